"""The manual against the product."""

import re
from pathlib import Path

import builders
import pytest

from grpo import Config, GRPOTrainer
from grpo.config import DistillConfig, TraceConfig

ROOT = Path(__file__).parents[1]


def test_every_setting_is_listed():
    listed = re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/settings.md").read_text(), re.M)
    assert set(listed) - {"wandb", "revision", "train.lora"} == {
        key for kind in (Config, TraceConfig, DistillConfig) for key in kind.key_types()
    }


def test_every_logged_number_is_explained(model, tmp_path):
    config = builders.config(model, tmp_path, "train.steps=1", "revision.detector=probe")
    GRPOTrainer(config, [], builders.PROBLEMS).train()
    page = (ROOT / "docs/runs.md").read_text()
    for pattern in ("metrics.jsonl", "rollouts/*"):
        keys = set(builders.json_lines(tmp_path, pattern)[0]) - {"reward/pear"}
        assert [key for key in keys if f"`{key.removeprefix('seconds/')}`" not in page] == []


@pytest.mark.parametrize("page", ["README.md", "docs/rewards.md"])
def test_the_python_examples_run(page, model, tmp_path, monkeypatch):
    load, small = Config.load, builders.overrides(model, tmp_path, "data.source=demo")
    monkeypatch.setattr(Config, "load", lambda recipe, more: load(recipe, [*more, *small]))
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S):
        exec(example, {})
    assert "reward/brevity" in builders.json_lines(tmp_path, "metrics.jsonl")[0]
