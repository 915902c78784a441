"""A whole run: checks first, then steps, checkpoints and the exported model."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpo.config import Config
from grpo.console import console, progress_bar, say, show_messages, step_line
from grpo.data.grading import Grader
from grpo.data.order import fingerprint
from grpo.data.sources import load_problems, problems_from_rows
from grpo.diagnosis import diagnose
from grpo.errors import UserError
from grpo.hardware import tune_process
from grpo.learning import checkpoint
from grpo.learning.learner import Learner
from grpo.lifeline import lifeline
from grpo.machine import Machine
from grpo.memory import MemoryPlan
from grpo.placement import warn_of_launcher_settings
from grpo.processes import die_with_launcher
from grpo.ranks import Ranks
from grpo.rewards.terms import Rewards
from grpo.rollouts import open_chat
from grpo.run_folder import Position, RunFolder
from grpo.run_plan import plan_run, refusal
from grpo.sampling.engines import open_sampler, sampling_stride
from grpo.step import Stepper
from grpo.tracking import tracker
from grpo.watchdog import Watchdog

logger = logging.getLogger(__name__)


class GRPOTrainer:
    def __init__(
        self,
        config: Config,
        rewards: Sequence[Callable] = (),
        problems: Iterable[Mapping[str, Any]] | None = None,
        *,
        check_memory: bool = True,
    ) -> None:
        """Check all that can be checked without the model's weights.

        `rewards` are added to the config's, each with weight 1. `problems`, a `Dataset` or a list
        of dicts, takes the place of `data.source`. Under a launcher, every rank gives the same.
        """
        show_messages()
        die_with_launcher()
        self.ranks = Ranks.from_launcher()
        self.config = config = Config(**config.model_dump())  # model_copy skips the checks
        if config.wandb:
            config.wandb.check_installed()
        warn_of_launcher_settings(config.train)
        self.rewards = Rewards(config.rewards, rewards)
        if check_memory:
            self._plan(prompt_tokens=0)  # before any download
        data = config.data
        read = load_problems(data) if problems is None else problems_from_rows(problems, data)
        self.chat = open_chat(config.model, data)
        self.problems, self.prompt_tokens = self.chat.usable(read)
        epoch = math.ceil(len(self.problems) / config.rollout.prompts_per_step)
        self.steps = config.train.steps or epoch
        if len(self.problems) < config.rollout.prompts_per_step:
            logger.warning(
                f"There are only {len(self.problems)} problems, so every step repeats them: "
                f"lower rollout.prompts_per_step (now {config.rollout.prompts_per_step})."
            )

    def train(self) -> Path:
        """Run the steps that the run folder still lacks. Returns the folder of the result."""
        ranks, plan = self.ranks, self._plan(self.prompt_tokens)
        inputs = {"problems": fingerprint(self.problems), "reward_names": list(self.rewards.terms)}
        folder = RunFolder(self.config, inputs)
        with Watchdog() as watchdog, lifeline(ranks, watchdog):
            self._check_ranks_agree(inputs, plan)
            with ranks.led(folder.open(self.steps)) as position:
                folder.check_shared(ranks.gather(folder.run_id)[0])
                if ranks.gather(folder.is_finished(self.steps))[0]:
                    say(f"The run is finished. Its model is in {folder.model}")
                    return folder.model
                say(f"{self.summary()}\n{plan}")
                learner = self._open_learner(plan, folder, position)
                if position.step < self.steps:
                    self._take_steps(plan, learner, folder, position, watchdog)
                with ranks.led(folder.export(self.steps)) as destination:
                    learner.export(destination)
                    if ranks.is_main:
                        self.chat.tokenizer.save_pretrained(destination)
        say(f"Saved the model in {folder.model}")
        return folder.model

    def summary(self) -> str:
        config, rollout = self.config, self.config.rollout
        trained = f"LoRA of rank {config.train.lora.rank}" if config.train.lora else "all weights"
        epochs = self.steps * rollout.prompts_per_step / len(self.problems)
        return (
            f"model    {config.model} ({trained})\n"
            f"batches  {self.steps} of {rollout.prompts_per_step} prompts x {rollout.group_size}, "
            f"{epochs:,.2f} passes over {len(self.problems):,} problems\n"
            f"rewards  {' + '.join(self.rewards.terms)}"
        )

    def _plan(self, prompt_tokens: int) -> MemoryPlan:
        machine = Machine.here(self.ranks)
        plan = plan_run(self.config, machine, prompt_tokens)
        if not plan.fits:
            raise UserError(refusal(self.config, machine, prompt_tokens))
        return plan

    def _check_ranks_agree(self, inputs: Mapping[str, Any], plan: MemoryPlan) -> None:
        """Ranks that differ would hang, or train on a mixture."""
        own = {**self.config.model_dump(), **inputs, "precision": plan.learner.dtype}
        own["number of ranks on the node"] = self.ranks.local_count
        main = self.ranks.gather(own)[0]
        if different := [name for name in own if own[name] != main[name]]:
            raise UserError(f"this rank and rank 0 differ in their {' and '.join(different)}")

    def _open_learner(self, plan: MemoryPlan, folder: RunFolder, position: Position) -> Learner:
        config = self.config
        tune_process(self.ranks.device, self.ranks.local_count)
        learner = Learner(
            config.model,
            config.train,
            plan.learner,
            self.ranks,
            temperature=config.rollout.temperature,
            reference=config.train.kl_coef > 0,
            seed=config.seed,
        )
        if position.step:
            say(f"Resuming after step {position.step}")
            checkpoint.load(learner.optimizer, folder.checkpoint_at(position))
        return learner

    def _take_steps(
        self,
        plan: MemoryPlan,
        learner: Learner,
        folder: RunFolder,
        position: Position,
        watchdog: Watchdog,
    ) -> None:
        config, ranks, (engine,) = self.config, self.ranks, plan.engines
        wandb = config.wandb if ranks.is_main else None
        diagnosed: set[str] = set()
        with (
            open_sampler(engine, self.chat.end_ids, ranks, watchdog.trip) as sampler,
            Grader() as grader,
            tracker(wandb, folder.path, folder.run_id, config.model_dump()) as track,
            progress_bar("training", self.steps, position.step) as bar,
        ):
            if position.step:
                sampler.load_weights(learner.changed_weights(), version=position.step)
            stepper = Stepper(
                config=config,
                steps=self.steps,
                problems=self.problems,
                chat=self.chat,
                ranks=ranks,
                sampler=sampler,
                sampling_stride=sampling_stride(engine, ranks),
                grader=grader,
                rewards=self.rewards,
                learner=learner,
                position=position,
                report=bar.doing,
            )
            for step in range(position.step + 1, self.steps + 1):
                metrics, rollouts = stepper.step()
                if ranks.is_main:
                    folder.record(metrics, rollouts)
                track(metrics)
                bar.advance()
                left = "" if console.is_terminal else f"  {bar.time_left()}"  # a log has no bar
                say(step_line(metrics, self.steps) + left)
                for kind, advice in diagnose(metrics, config):
                    if kind not in diagnosed:
                        diagnosed.add(kind)
                        logger.warning(
                            f"Step {step}: {advice} A changed run needs a new output_dir."
                        )
                if step % config.train.checkpoint_every == 0 or step == self.steps:
                    bar.doing("checkpoint")
                    with ranks.led(folder.checkpoint(stepper.position)) as destination:
                        checkpoint.save(learner.optimizer, destination, ranks)
