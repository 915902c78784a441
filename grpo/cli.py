"""The `grpo` command. Each subcommand imports what it needs, so the quick ones stay quick."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from grpo.console import complain, say, show_messages
from grpo.errors import RunError, UserError
from grpo.processes import exit_at_once, one_of_several_ranks, under_launcher


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse takes one run of positionals, and overrides may come on both sides of a flag.
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(w.startswith("-") for w in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)} (a setting is written key=value)")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    show_messages()
    if not (arguments.shared and under_launcher()):
        return _status_of(arguments.run, arguments)
    status = _status_of(_on_every_rank, arguments)
    if one_of_several_ranks():  # the threads of torch's process groups can abort an orderly exit
        exit_at_once(status)
    return status


def _on_every_rank(arguments: Namespace) -> None:
    """From the first line, so that a mistake on one node does not leave the others waiting."""
    from grpo.lifeline import together
    from grpo.ranks import Ranks

    with together(Ranks.from_launcher()):
        arguments.run(arguments)


def _status_of(run: Callable[[Namespace], None], arguments: Namespace) -> int:
    try:
        run(arguments)
        sys.stdout.flush()
    except UserError as error:
        complain(str(error))
        return 2
    except RunError as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parser() -> ArgumentParser:
    parser = ArgumentParser("grpo", description="Train reasoning models to think less.")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Callable[[Namespace], None]) -> ArgumentParser:
        subparser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run, shared=run in (_train, _sample, _label, _distill, _revise))
        return subparser

    def overrides(subparser: ArgumentParser, example: str) -> None:
        subparser.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help=f"such as {example}"
        )

    train = command("train", _train)
    train.add_argument("--config", required=True, help="a YAML file, or a recipe such as pear.yaml")
    train.add_argument(
        "--dry-run", action="store_true", help="print the config, the memory plan and one prompt"
    )
    train.add_argument("--gpus", metavar="NxGB", help="plan a dry run for other GPUs, such as 4x80")
    overrides(train, "train.steps=10")

    data = command("data", _data)
    data.add_argument("source", help="a known name such as gsm8k, a hub id or a file")
    data.add_argument("--limit", type=int, metavar="N", help="only the first N")
    overrides(data, "data.split=test or data.answer_column=gold")

    grade = command("grade", _grade)
    grade.add_argument("file", type=Path, help="JSON Lines with the keys gold and response")

    for name, run, recipe, example in (
        ("sample", _sample, "label.yaml", "data.limit=100"),
        ("label", _label, "label.yaml", "traces=mine.jsonl or revision.detector=probe"),
        ("distill", _distill, "reflection-model.yaml", "labels=runs/labels/labels.jsonl"),
        ("revise", _revise, "revise.yaml", "revision.detector=probe"),
    ):
        job = command(name, run)
        job.add_argument("--config", default=recipe, help=f"a YAML file; {recipe} by default")
        overrides(job, example)

    repro = command("repro-rea", _repro_rea)
    repro.add_argument(
        "--scale", choices=["full", "small"], default="full", help="small is for a CPU"
    )
    repro.add_argument("--seed", type=int, default=0, help="for every stage")
    repro.add_argument("--output", type=Path, help="runs/repro-rea-SCALE-seedN by default")
    repro.add_argument("--dry-run", action="store_true", help="only print the stages")
    overrides(repro, "label:data.limit=2000; the recipes are label, distill, train and test")

    demo = command("demo", _demo)
    demo.add_argument("--seed", type=int, default=0, help="for every stage")
    demo.add_argument("--output", type=Path, help="runs/demo, or runs/demo-seedN, by default")
    overrides(demo, "rewards.pear.alpha=0.5, for the PEAR stage")
    return parser


def _train(arguments: Namespace) -> None:
    """Train a model, or resume the run in its output_dir."""
    from grpo.config import Config

    if arguments.gpus and not arguments.dry_run:
        raise UserError("--gpus is for --dry-run. To train on several, use `accelerate launch`")
    config = Config.load(arguments.config, arguments.overrides)
    if arguments.dry_run:
        from grpo.dry_run import dry_run

        dry_run(config, arguments.gpus)
    else:
        from grpo.trainer import GRPOTrainer

        GRPOTrainer(config).train()


def _data(arguments: Namespace) -> None:
    """Print the problems as they are read, as JSON Lines."""
    from grpo.config import Config
    from grpo.data.sources import load_problems
    from grpo.recipes import apply_overrides

    values = {"model": "none", "data": {"source": arguments.source, "limit": arguments.limit}}
    overrides = [f"data.{override.removeprefix('data.')}" for override in arguments.overrides]
    for problem in load_problems(Config(**apply_overrides(values, overrides, Config)).data):
        _emit({"id": problem.id, "question": problem.question, "answer": problem.answer})


def _grade(arguments: Namespace) -> None:
    """Grade responses, and print a JSON line for each."""
    from grpo.data.grade_file import grade_file

    for verdict in grade_file(arguments.file):
        _emit({"correct": verdict.correct, "extracted": verdict.extracted})


def _sample(arguments: Namespace) -> None:
    """Sample and grade a model's responses, into traces.jsonl."""
    from grpo.config import TraceConfig

    config = TraceConfig.load(arguments.config, arguments.overrides)
    from grpo.jobs.labelling import Labelling

    job = Labelling(config)
    with job.open():
        job.sample()


def _label(arguments: Namespace) -> None:
    """Find which chunks of sampled or supplied traces state the result, into labels.jsonl."""
    from grpo.config import TraceConfig

    config = TraceConfig.load(arguments.config, arguments.overrides)
    from grpo.jobs.labelling import Labelling

    job = Labelling(config)
    with job.open():
        job.label()


def _distill(arguments: Namespace) -> None:
    """Train a reflection model on labels, and test it on held-out ones."""
    from grpo.config import DistillConfig

    config = DistillConfig.load(arguments.config, arguments.overrides)
    from grpo.jobs.distill import distill

    distill(config)


def _revise(arguments: Namespace) -> None:
    """Measure accuracy and tokens under each kind of cut, with no training."""
    from grpo.config import TraceConfig

    config = TraceConfig.load(arguments.config, arguments.overrides)
    from grpo.jobs.revise import revise

    revise(config)


def _repro_rea(arguments: Namespace) -> None:
    """Run every stage of REA-RL, or those that are still to do."""
    from grpo.repro.rea import rea_stages
    from grpo.repro.stages import run_stages

    scale, seed = arguments.scale, arguments.seed
    folder = (arguments.output or Path(f"runs/repro-rea-{scale}-seed{seed}")).expanduser()
    run_stages(folder, rea_stages(folder, scale, seed, arguments.overrides), arguments.dry_run)


def _demo(arguments: Namespace) -> None:
    """Teach a small model to overthink, then train that out with PEAR. Runs on a CPU."""
    from grpo.demo import run_demo

    folder = Path(f"runs/demo-seed{arguments.seed}" if arguments.seed else "runs/demo")
    run_demo(arguments.output or folder, arguments.seed, arguments.overrides)


def _emit(row: dict[str, Any]) -> None:
    print(json.dumps(row))
