"""A whole run: checks first, then steps, checkpoints and the exported model."""

import logging
import math
import os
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
from grpo.learning.learner import Learner
from grpo.learning.memory import plan_memory
from grpo.rewards.terms import Rewards
from grpo.rollouts import open_chat, open_sampler
from grpo.run_folder import Position, RunFolder
from grpo.step import Stepper
from grpo.tracking import tracker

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
        of dicts, takes the place of `data.source`.
        """
        show_messages()
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError(
                "training runs in one process: launch with `accelerate launch --num_processes 1`"
            )
        self.config = config = Config(**config.model_dump())  # model_copy skips the checks
        if config.wandb:
            config.wandb.check_installed()
        self.rewards = Rewards(config.rewards, rewards)
        self.plan = plan_memory(
            config.model,
            config.train,
            max_tokens=config.rollout.max_tokens,
            reference=config.train.kl_coef > 0,
        )
        if check_memory:
            self.plan.check(config.model)
        data = config.data
        read = load_problems(data) if problems is None else problems_from_rows(problems, data)
        self.chat = open_chat(config.model, data)
        self.problems = self.chat.usable(read)
        epoch = math.ceil(len(self.problems) / config.rollout.prompts_per_step)
        self.steps = config.train.steps or epoch
        if len(self.problems) < config.rollout.prompts_per_step:
            logger.warning(
                f"There are only {len(self.problems)} problems, so every step repeats them: "
                f"lower rollout.prompts_per_step (now {config.rollout.prompts_per_step})."
            )

    def train(self) -> Path:
        """Run the steps that the run folder still lacks. Returns the folder of the result."""
        inputs = {"problems": fingerprint(self.problems), "reward_names": list(self.rewards.terms)}
        folder = RunFolder(self.config, inputs)
        with folder.open(self.steps) as position:
            if folder.is_finished(self.steps):
                say(f"The run is finished. Its model is in {folder.model}")
                return folder.model
            say(self.summary())
            learner = self._open_learner(folder, position)
            if position.step < self.steps:
                self._take_steps(learner, folder, position)
            with folder.export(self.steps) as destination:
                learner.export(destination)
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
            f"rewards  {' + '.join(self.rewards.terms)}\n"
            f"engine   torch (embedded), {self.plan}"
        )

    def _open_learner(self, folder: RunFolder, position: Position) -> Learner:
        config = self.config
        tune_process(self.plan.device)
        learner = Learner(
            config.model,
            config.train,
            self.plan,
            temperature=config.rollout.temperature,
            reference=config.train.kl_coef > 0,
            seed=config.seed,
        )
        if position.step:
            say(f"Resuming after step {position.step}")
            learner.optimizer.load(folder.tensors_at(position))
        return learner

    def _take_steps(self, learner: Learner, folder: RunFolder, position: Position) -> None:
        config = self.config
        sampler = open_sampler(config.model, self.chat, self.plan)
        sampler.load_weights(learner.changed_weights())
        diagnosed: set[str] = set()
        with (
            Grader() as grader,
            tracker(config.wandb, folder.path, folder.run_id, config.model_dump()) as track,
            progress_bar("training", self.steps, position.step) as bar,
        ):
            stepper = Stepper(
                config=config,
                steps=self.steps,
                problems=self.problems,
                chat=self.chat,
                sampler=sampler,
                grader=grader,
                rewards=self.rewards,
                learner=learner,
                position=position,
                report=bar.doing,
            )
            for step in range(position.step + 1, self.steps + 1):
                metrics, rollouts = stepper.step()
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
                    with folder.checkpoint(stepper.position) as file:
                        learner.optimizer.save(file)
