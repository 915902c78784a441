"""Sampled tokens trained on per second of the whole step, for us and for TRL without vLLM.

Each side runs in a process of its own, on the same prompts, with the same objective, precision,
threads and allocator settings. The first step warms up and is not counted.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from importlib.metadata import version
from pathlib import Path

import torch

from grpo import Config, GRPOTrainer
from grpo.data.sources import load_problems
from grpo.hardware import choose_device, has_native_bf16, tune_process
from grpo.machine import Machine
from grpo.ranks import Ranks


def untied_reward(text: str) -> float:
    """So small a model rarely solves a problem, and tied groups could be skipped."""
    return zlib.crc32(text.encode()) / 2**32


def run_ours(config: Config, _: argparse.Namespace) -> list[dict]:
    def untied(group):
        return [untied_reward(rollout.text) for rollout in group.rollouts]

    GRPOTrainer(config, rewards=[untied]).train()
    lines = Path(config.output_dir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def run_trl(config: Config, arguments: argparse.Namespace) -> list[dict]:
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    steps: list[dict] = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()
            steps.append({})

        def on_step_end(self, *_, **__):
            steps[-1]["seconds"] = time.perf_counter() - self.start

    timer = Timer()

    def untied(completions, completion_ids, **_):
        steps[-1]["seconds/sample"] = time.perf_counter() - timer.start
        steps[-1]["sampled_tokens"] = sum(map(len, completion_ids))
        return [untied_reward(completion[0]["content"]) for completion in completions]

    device, rollout = choose_device(), config.rollout
    tune_process(device)
    settings = trl.GRPOConfig(
        output_dir=config.output_dir,
        use_cpu=device.type == "cpu",
        model_init_kwargs={"dtype": "float32"},
        bf16=has_native_bf16(device),
        gradient_checkpointing=False,
        per_device_train_batch_size=arguments.trl_micro_batch,
        gradient_accumulation_steps=(
            rollout.prompts_per_step * rollout.group_size // arguments.trl_micro_batch
        ),
        num_generations=rollout.group_size,
        max_completion_length=rollout.max_tokens,
        max_steps=config.train.steps,
        learning_rate=config.train.lr,
        lr_scheduler_type="constant",
        beta=config.train.kl_coef,
        use_bias_correction_kl=False,
        loss_type="grpo",
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=1,
    )
    rows = [
        {"prompt": [{"role": "user", "content": f"{p.question}\n\n{config.data.instruction}"}]}
        for p in load_problems(config.data)
    ]
    trainer = trl.GRPOTrainer(
        config.model, untied, settings, Dataset.from_list(rows), callbacks=[timer]
    )
    trainer.train()
    norms = [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log]
    return [step | {"grad_norm": norm} for step, norm in zip(steps, norms, strict=True)]


SIDES = {"ours": run_ours, "trl": run_trl}


def measure(arguments: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        config = Config.load(
            "pear.yaml",
            [
                "model=HuggingFaceTB/SmolLM2-135M-Instruct",
                f"output_dir={folder}",
                "data.shuffle=false",
                "rollout.engine=torch",
                "rollout.prompts_per_step=8",
                "rollout.group_size=4",
                "rollout.max_tokens=384",
                f"train.steps={1 + arguments.steps}",
                *arguments.overrides,
            ],
        )
        steps = SIDES[arguments.side](config, arguments)[1:]
    if not all(step["grad_norm"] > 0 for step in steps):
        raise RuntimeError("a step had no gradient, so its time says nothing")
    keys = ("sampled_tokens", "seconds", "seconds/sample")
    means = {key: sum(step[key] for step in steps) / len(steps) for key in keys}
    return means | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--trl-micro-batch", type=int, default=4)
    parser.add_argument("--side", choices=SIDES, help="run one side and print its figures as JSON")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(measure(arguments)))
        return

    rates, rows = {}, []
    for side, name in [("trl", f"TRL {version('trl')}"), ("ours", "Concise GRPO")]:
        command = [sys.executable, __file__, *sys.argv[1:], "--side", side]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        step = json.loads(output.splitlines()[-1])
        rates[side] = step["sampled_tokens"] / step["seconds"]
        rows.append(
            f"| {name} | {rates[side]:.0f} | {step['sampled_tokens']:,.0f} "
            f"| {step['seconds/sample']:.1f} s | {step['seconds'] - step['seconds/sample']:.1f} s "
            f"| {step['peak_gb']:.1f} GB |"
        )
    print("| | tokens/s | tokens a step | sampling | the rest | peak host memory |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")
    where = f"{Machine.here(Ranks()).device_name} with {torch.get_num_threads()} threads"
    print(f"\n{rates['ours'] / rates['trl']:.2f} times TRL, on {where}")


if __name__ == "__main__":
    main()
