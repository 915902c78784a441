"""`grpo eval`."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from grpo.config import EvalConfig
from grpo.console import say, show_messages
from grpo.data.grading import Grader
from grpo.errors import UserError
from grpo.evaluation.evaluator import Evaluator
from grpo.evaluation.folder import EvalFolder
from grpo.evaluation.outcomes import Figures
from grpo.evaluation.settings import PAPERS_MAX_TOKENS
from grpo.evaluation.summary import summary_table
from grpo.hardware import tune_process
from grpo.jobs.subject import Subject
from grpo.lifeline import together
from grpo.machine import Machine
from grpo.memory import MemoryPlan, plan_inference
from grpo.models import weights_digest
from grpo.placement import Wanted
from grpo.ranks import Ranks
from grpo.report.entries import START, Entry
from grpo.report.page import write_report
from grpo.run_log import RunLog
from grpo.sampling.engines import Engines, open_engines
from grpo.stored import lock_folder


def evaluate(config: EvalConfig) -> dict[str, Figures]:
    """Each set's figures. Only the samples that the output folder still lacks are taken."""
    show_messages()
    ranks, subject = Ranks.from_launcher(), Subject.find(config.model)
    folder = EvalFolder(output_of(config))
    with together(ranks) as watchdog, ExitStack() as stack:
        chat = subject.chat(config.data)
        evaluator = Evaluator(config.eval, chat, PAPERS_MAX_TOKENS, config.seed, ranks)
        plan = plan_evaluation(
            config.model_copy(update={"model": subject.base}),
            Machine.here(ranks),
            evaluator.context,
            evaluator.responses_at_once,
        ).checked("evaluating")
        identity = subject.identity | {"precision": config.precision}
        ranks.check_agreed(config.model_dump() | identity)
        stack.enter_context(ranks.led(lock_folder(folder.path)))

        @cache
        def engines() -> Engines:
            say(str(plan))
            tune_process(ranks.device, ranks.local_count)
            weights = stack.enter_context(subject.weights(folder.path / "merged.partial", ranks))
            engine = replace(plan.engines[0], model=weights)
            return stack.enter_context(open_engines(engine, chat.end_ids, ranks, watchdog.trip))

        return evaluator(folder, identity, engines, stack.enter_context(Grader()))


def evaluate_and_print(config: EvalConfig) -> None:
    results = evaluate(config)
    if Ranks.from_launcher().is_main:
        summary_table(config.model, results).print()
        say(f"\nThe figures and every sample are in {output_of(config)}")


def evaluate_and_report(config: EvalConfig) -> None:
    """A run's model against the one that it began from."""
    run, *both = before_and_after(config)
    for each in both:
        evaluate(each)
    if Ranks.from_launcher().is_main:
        before, after = (Path(each.output_dir) for each in both)
        page = _chosen_output(config) or run.path / f"report{_variant(config)}.html"
        write_report(
            [Entry(run.name, [after], trained_in=[run.path])], page, Entry(START, [before])
        )


def before_and_after(config: EvalConfig) -> tuple[RunLog, EvalConfig, EvalConfig]:
    """The run that `config.model` names, and the same evaluation of its first and last weights."""
    subject = Subject.find(config.model)
    if not (run := subject.run):
        raise UserError(
            f"{config.model} is not a training run's folder, so its starting model is unknown. "
            "Evaluate each model, then give their folders to `grpo report`"
        )
    start = run.config["model"]
    if run.start_weights and weights_digest(start) != run.start_weights:
        raise UserError(f"the run began from {start}, which is not there now or has other weights")

    def of(model: str, output: Path) -> EvalConfig:
        own = {"model": model, "output_dir": str(output), "data": subject.prompted(config.data)}
        return config.model_copy(update=own)

    after, chosen = output_of(config), _chosen_output(config)
    before, after = (after / "before", after / "after") if chosen else (run.start_of(after), after)
    return run, of(start, before), of(config.model, after)


def output_of(config: EvalConfig) -> Path:
    if chosen := _chosen_output(config):
        return chosen
    run = Subject.find(config.model).run
    path = run.evaluation_after if run else Path("runs/eval", Path(config.model).absolute().name)
    return path.with_name(path.name + _variant(config))


def _chosen_output(config: EvalConfig) -> Path | None:
    return Path(config.output_dir).expanduser() if "output_dir" in config.model_fields_set else None


def _variant(config: EvalConfig) -> str:
    """Ends a default folder's name, so that a quick trial is not in the way of the real thing."""
    own, subject = config.eval, Subject.find(config.model)
    numbers = {
        "limit": own.limit,
        "tokens": own.max_tokens != PAPERS_MAX_TOKENS and own.max_tokens,
        "samples": own.samples,
        "seed": config.seed,
    }
    words = {"no-think": own.no_think, "adapter": subject.adapter and subject.run}
    return "".join(
        [f"-{name}{number}" for name, number in numbers.items() if number]
        + [f"-{word}" for word, applies in words.items() if applies]
    )


def plan_evaluation(
    config: EvalConfig, machine: Machine, context: int, responses: int
) -> MemoryPlan:
    wanted = Wanted(config.model, config.rollout, context, responses, 1, trained=False)
    return plan_inference(machine, config.model, config.precision, context, [wanted])
