"""The demo: plant overthinking in a small model, then train it out with PEAR."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from grpo.atomic import replace_text, whole_folder
from grpo.config import Config
from grpo.console import printable, progress_bar, say
from grpo.core import Group
from grpo.data.demo_task import demo_stories, overthinking_solution
from grpo.data.grading import Grader
from grpo.data.settings import DataSettings
from grpo.data.sources import load_problems
from grpo.errors import UserError
from grpo.hardware import tune_process
from grpo.learning.learner import Learner
from grpo.learning.packing import Demonstration
from grpo.learning.settings import LearnerSettings
from grpo.machine import Machine
from grpo.memory import plan_memory
from grpo.metrics import response_metrics
from grpo.placement import Wanted
from grpo.ranks import Ranks
from grpo.rollouts import grade_groups, open_chat, sample_groups
from grpo.run_plan import plan_run
from grpo.sampling.engines import open_engines
from grpo.sampling.settings import RolloutSettings
from grpo.supervised import imitate
from grpo.trainer import GRPOTrainer

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_START = LearnerSettings(lr=2e-4, schedule="linear", warmup_ratio=0.1)
WARM_START_STEPS, WARM_START_BATCH = 60, 8
TEST_PROBLEMS = DataSettings(source="demo", split="test")
# The papers' evaluation settings, but for the length.
TEST_SAMPLING = RolloutSettings(group_size=1, max_tokens=384, temperature=0.6, top_p=0.95)
PLANTED = (
    "\n\nThe overthinking was planted by the warm start.\n"
    "This shows the mechanism, not the paper's result."
)


def run_demo(folder: Path, seed: int, overrides: Sequence[str] = ()) -> None:
    start = folder.expanduser() / "start" / "model"
    own = [f"model={start}", f"output_dir={folder.expanduser() / 'pear'}", f"seed={seed}"]
    config = Config.load("demo.yaml", [*own, *overrides])
    if Ranks.from_launcher().count > 1:
        raise UserError("the demo runs in one process: start it without a launcher")
    if (config.model, config.seed) != (str(start), seed):
        raise UserError("the demo makes its own model: choose it with --seed and --output")
    # A mistake in the PEAR stage's placement should not wait for the warm start.
    plan_run(config.model_copy(update={"model": BASE_MODEL}), Machine.here(Ranks()))
    say("1/3 Warm start: teaching the model to solve word problems, and to overthink them", "bold")
    if start.exists():
        say(f"Already done, in {start}")
    else:
        warm_start(config, start)

    say("\n2/3 Training with PEAR", "bold")
    trained = GRPOTrainer(config).train()

    say("\n3/3 Testing both models on problems that neither has seen", "bold")
    tested = {"before": evaluate(start, config), "after": evaluate(trained, config)}
    results = {
        name: response_metrics([group.rollouts[0] for group in groups])
        for name, groups in tested.items()
    }
    replace_text(Path(config.output_dir) / "demo.json", json.dumps(results, indent=2) + "\n")
    print(printable(_examples(**tested)))
    print(comparison(len(tested["after"]), "PEAR", **results) + PLANTED)


def warm_start(config: Config, destination: Path) -> None:
    chat = open_chat(BASE_MODEL, config.data)
    rng = random.Random(config.seed)
    stories = list(
        zip(load_problems(DataSettings(source="demo")), demo_stories("train"), strict=True)
    )
    demonstrations = [
        Demonstration(
            chat.prompt(problem).ids,
            (*chat.encode(overthinking_solution(story, rng)), chat.tokenizer.eos_token_id),
        )
        for problem, story in rng.sample(stories, WARM_START_STEPS * WARM_START_BATCH)
    ]
    batches = [demonstrations[step::WARM_START_STEPS] for step in range(WARM_START_STEPS)]

    alone = Ranks()
    context = max(len(each.prompt_ids + each.response_ids) for each in demonstrations)
    plan = plan_memory(
        Machine.here(alone), BASE_MODEL, WARM_START, context=context, reference=False
    )
    tune_process(alone.device)
    learner = Learner(BASE_MODEL, WARM_START, plan.learner, alone)
    with progress_bar("warm start", len(batches)) as bar:
        for step, loss in enumerate(imitate(learner, batches, WARM_START), start=1):
            bar.advance()
            if step % 10 == 0:
                say(f"step {step:>3}/{len(batches)}  loss {loss:.3f}")
    with whole_folder(destination) as folder:
        learner.export(folder)
        chat.tokenizer.save_pretrained(folder)
    say(f"Saved the starting model in {destination}")


def evaluate(model: Path, config: Config) -> list[Group]:
    chat = open_chat(str(model), config.data)
    problems, prompt_tokens = chat.usable(load_problems(TEST_PROBLEMS))
    context, alone = prompt_tokens + TEST_SAMPLING.max_tokens, Ranks()
    wanted = Wanted(str(model), config.rollout, context, len(problems), 1, trained=False)
    (plan,) = plan_memory(
        Machine.here(alone),
        str(model),
        config.train,
        context=context,
        reference=False,
        engines=[wanted],
        role=None,
    ).engines
    with (
        open_engines(plan, chat.end_ids, alone) as engines,
        progress_bar("testing", len(problems)) as bar,
        Grader() as grader,
    ):
        sampled = sample_groups(
            engines,
            chat,
            problems,
            TEST_SAMPLING,
            run_seed=config.seed,
            on_group=lambda *_: bar.advance(),
        )
        return grade_groups(grader, chat, sampled, alone)


def _examples(before: list[Group], after: list[Group]) -> str:
    """Both models' responses to the problem whose two lengths are the most typical."""
    pairs = [(b.rollouts[0], a.rollouts[0]) for b, a in zip(before, after, strict=True)]
    means = [fmean(len(pair[side].response_ids) for pair in pairs) for side in (0, 1)]
    typical = min(
        range(len(pairs)),
        key=lambda i: sum(abs(len(pairs[i][side].response_ids) - means[side]) for side in (0, 1)),
    )
    lines = [f"\n{before[typical].problem.question}"]
    for name, rollout in zip(("Before", "After"), pairs[typical], strict=True):
        verdict = "correct" if rollout.correct else "wrong"
        lines.append(f"--- {name}: {len(rollout.response_ids)} tokens, {verdict}\n{rollout.text}")
    return "\n\n".join(lines)


def comparison(
    problems: int, method: str, before: dict[str, float], after: dict[str, float]
) -> str:
    points = 100 * (after["accuracy"] - before["accuracy"])
    return (
        f"\n{f'{problems} test problems':<20}{'accuracy':>12}{'mean tokens':>14}\n"
        f"{'before':<20}{before['accuracy']:>12.1%}{before['mean_tokens']:>14.1f}\n"
        f"{f'after {method}':<20}{after['accuracy']:>12.1%}{after['mean_tokens']:>14.1f}\n"
        f"{'change':<20}{f'{points:+.1f} points':>12}"
        f"{after['mean_tokens'] / before['mean_tokens'] - 1:>+14.1%}"
    )
