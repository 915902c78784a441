"""The stages of REA-RL. At the small scale they run on a CPU, with the demo's model and task."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from grpo import demo
from grpo.atomic import replace_text
from grpo.config import Config, DistillConfig, Recipe, TraceConfig
from grpo.console import say
from grpo.data.files import read_json_lines
from grpo.data.sources import load_problems
from grpo.errors import UserError
from grpo.jobs.distill import plan_distilling
from grpo.jobs.labelling import check_labeller, plan_labelling, plan_sampling
from grpo.jobs.traces import from_row
from grpo.machine import Machine
from grpo.memory import MemoryPlan
from grpo.recipes import apply_overrides
from grpo.repro.stages import Stage, run_command
from grpo.rewards.reflection import MEASURED_ON
from grpo.rewards.terms import Rewards
from grpo.rollouts import open_chat
from grpo.run_plan import plan_run

R = TypeVar("R", bound=Recipe)

_RECIPES = {
    "label": "label.yaml",
    "distill": "reflection-model.yaml",
    "train": "rea.yaml",
    "test": "revise.yaml",
}
_SMALL_REVISION = ["revision.min_chunk=8", "revision.finish_tokens=32"]
_SMALL_SAMPLING = ["data.source=demo", "rollout.max_tokens=384"]
_SMALL = {
    # No teacher that runs on a CPU labels well enough.
    "label": [*_SMALL_SAMPLING, *_SMALL_REVISION, "data.limit=64", "revision.detector=probe"],
    "distill": [
        f"model={demo.BASE_MODEL}",
        *("train.lr=1e-3", "train.batch_size=8", "train.window=1024", "train.held_out=0.15"),
    ],
    "train": [
        *_SMALL_SAMPLING,
        *_SMALL_REVISION,
        *("rollout.prompts_per_step=8", "train.steps=12", "train.checkpoint_every=4"),
        *("train.lora=null", "train.lr=1e-5", "train.schedule=linear", "train.warmup_ratio=0"),
    ],
    "test": [*_SMALL_SAMPLING, "data.split=test", "rollout.prompts_per_step=256"],
}
_PROMPT_TOKENS = 512  # for the plans that are made before any data is read


def rea_stages(folder: Path, scale: str, seed: int, overrides: Sequence[str]) -> list[Stage]:
    """An override is written `recipe:key=value`."""
    if unknown := [each for each in overrides if each.partition(":")[0] not in _RECIPES]:
        raise UserError(f"{unknown[0]} must start with one of {':, '.join(_RECIPES)}:")
    for override in overrides:
        if override.partition(":")[2].partition("=")[0] in ("output_dir", "labels", "traces"):
            raise UserError(f"{override}: the stages pass their own files on. Set only --output")
    small, start = scale == "small", folder / "start" / "model"

    def load(kind: type[R], recipe: str, output: str, *own: str) -> R:
        chosen = [each.partition(":")[2] for each in overrides if each.startswith(f"{recipe}:")]
        own = (f"seed={seed}", f"output_dir={folder / output}", *own)
        return kind.load(_RECIPES[recipe], [*(_SMALL[recipe] if small else []), *own, *chosen])

    label = load(TraceConfig, "label", "labels", *([f"model={start}"] if small else []))
    traces, labels = (folder / "labels" / f"{name}.jsonl" for name in ("traces", "labels"))
    distill = load(DistillConfig, "distill", "reflection-model", f"labels={labels}")
    policy, reflector = f"model={label.model}", folder / "reflection-model" / "model"
    solved, measured = folder / "solved.jsonl", folder / "threshold.json"
    train = load(
        Config, "train", "train", policy, f"data.source={solved}", f"revision.model={reflector}"
    )
    tests = {
        "before": load(TraceConfig, "test", "test-before", policy),
        "after": load(TraceConfig, "test", "test-after", f"model={folder / 'train' / 'model'}"),
    }

    # A model that an earlier stage makes is planned for with the one that it is made from.
    shape = f"model={demo.BASE_MODEL}" if small else policy
    stand_in = Config(**apply_overrides(train.model_dump(), [shape], Config))

    def planned(plan: Callable, config: TraceConfig) -> Callable[[Machine], MemoryPlan]:
        alike = config.model_copy(update={"model": stand_in.model})
        return partial(plan, alike, context=_PROMPT_TOKENS + config.rollout.max_tokens)

    def command(
        name: str, about: str, run: str, config: Recipe, result: Path, plan: Any, gpus: int = 0
    ) -> Stage:
        work = partial(run_command, run, config, gpus)
        check = partial(_check, run, config)
        return Stage(name, about, work, result, config.model_dump(mode="json"), plan, gpus, check)

    def run_training() -> None:
        options = json.loads(measured.read_text())
        given = [f"rewards.reflection.threshold={options['threshold']!r}"] if options else []
        run_command("train", Config(**apply_overrides(train.model_dump(), given, Config)), apart)

    apart = len(train.rollout.gpus) + len(train.revision.gpus if train.revision else ())
    found_by = "the probe" if label.revision.detector == "probe" else label.revision.model
    warm_start = Stage(
        "start",
        f"teach {demo.BASE_MODEL} to solve the demo's problems, and to overthink them",
        partial(_warm_start, stand_in, start),
        start,
        {"seed": seed},
    )
    return [
        *([warm_start] if small else []),
        command(
            "sample",
            f"{label.rollout.group_size} responses to each problem of {label.data.source}",
            "sample",
            label,
            traces,
            planned(plan_sampling, label),
            len(label.rollout.gpus),
        ),
        command(
            "label",
            f"find the chunks that state the result, with {found_by}",
            "label",
            label,
            labels,
            planned(plan_labelling, label),
            len(label.revision.gpus),
        ),
        command(
            "distil",
            f"train {distill.model} to give those labels",
            "distill",
            distill,
            reflector,
            partial(plan_distilling, distill),
        ),
        Stage(
            "threshold",
            "measure how often the responses reflect, and drop the problems that none solves",
            partial(_measure, label, train, traces, measured),
            measured,
            {"rewards": train.model_dump(mode="json")["rewards"]},
        ),
        Stage(
            "train",
            "GRPO with revisions, and the length and reflection rewards",
            run_training,
            folder / "train" / "model",
            train.model_dump(mode="json"),
            partial(plan_run, stand_in, prompt_tokens=_PROMPT_TOKENS, distilled_from=distill),
            apart,
        ),
        *(
            command(
                name,
                f"evaluate the model from {name} training on {test.data.source}",
                "sample",
                test,
                Path(test.output_dir, "traces.jsonl"),
                planned(plan_sampling, test),
                len(test.rollout.gpus),
            )
            for name, test in tests.items()
        ),
        Stage("report", "accuracy and tokens", partial(_report, folder, tests, small)),
    ]


def _check(command: str, config: Recipe) -> None:
    if isinstance(config, TraceConfig):
        load_problems(config.data)
        if command == "label":
            check_labeller(config)


def _warm_start(config: Config, start: Path) -> None:
    made_with = start.with_name("seed.txt")
    if made_with.exists() and start.exists() and made_with.read_text() != str(config.seed):
        raise UserError(f"{start} was made with another seed: choose another --output")
    if not start.exists():
        demo.warm_start(config, start)
    replace_text(made_with, str(config.seed))


def _measure(label: TraceConfig, train: Config, traces: Path, measured: Path) -> None:
    def rows() -> Any:
        return (row for _, row in read_json_lines(traces))

    right = [(row["problem_id"], row["correct"]) for row in rows()]
    ever, problems = {problem for problem, correct in right if correct}, load_problems(label.data)
    solved = [
        {"id": each.id, "question": each.messages or each.question, "answer": each.answer}
        for each in problems
        if each.id in ever
    ]
    if not solved:
        raise UserError(f"the model solves none of the problems: see its responses in {traces}")
    replace_text(measured.with_name("solved.jsonl"), "".join(json.dumps(e) + "\n" for e in solved))
    say(f"The model solves {len(solved):,} of {len(problems):,} problems at least once")

    rewards, options = Rewards(train.rewards), {}
    if rewards.needs_measuring() and len(right) >= MEASURED_ON:  # or else training measures it
        chat = open_chat(label.model, label.data)
        options = rewards.measure(from_row(row, chat)[1] for row in rows())["reflection"]
        say(f"The threshold is a reflection in {1 / options['threshold']:.1f} tokens")
    replace_text(measured, json.dumps(options) + "\n")


def _report(folder: Path, tests: dict[str, TraceConfig], small: bool) -> None:
    results = {}
    for name, test in tests.items():
        rows = [row for _, row in read_json_lines(Path(test.output_dir, "traces.jsonl"))]
        results[name] = {
            "accuracy": fmean(row["correct"] for row in rows),
            "mean_tokens": fmean(len(row["response_ids"]) for row in rows),
            "truncated": fmean(row["truncated"] for row in rows),
        }
    replace_text(folder / "report.json", json.dumps(results, indent=2) + "\n")
    problems = len({row["problem_id"] for row in rows})
    print(demo.comparison(problems, "REA-RL", **results) + (demo.PLANTED if small else ""))
