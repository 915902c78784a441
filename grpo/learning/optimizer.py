"""AdamW on fp32 master weights, whatever precision the model computes in."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from grpo.errors import UserError
from grpo.learning.settings import LearnerSettings


class MasterOptimizer:
    """Keeps a model's trainable fp32 weights as masters, and leaves it copies in `dtype`.

    bf16 has eight bits of precision: an update at a learning rate of 1e-6 would vanish in it, and
    so would one micro-batch's share of a long sum of gradients.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, settings: LearnerSettings) -> None:
        self.max_norm = settings.max_grad_norm
        self.working = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.masters = {name: parameter.data for name, parameter in self.working.items()}
        self.gradients = {name: torch.zeros_like(master) for name, master in self.masters.items()}
        for name, parameter in self.working.items():
            self.masters[name].grad = self.gradients[name]
            parameter.data = parameter.data.to(dtype)  # in fp32, still the master's memory
            parameter.register_post_accumulate_grad_hook(partial(_collect, self.gradients[name]))
        self.adam = torch.optim.AdamW(
            self.masters.values(),
            betas=settings.adam_betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # Made now rather than by the first step, so that there is always a whole state to save.
        for master in self.masters.values():
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self.adam.state[master] = {"step": master.new_zeros(()), **moments}

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradient. Returns its norm before clipping."""
        norm = nn.utils.get_total_norm(self.gradients.values())
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite; the weights were not changed")
        if self.max_norm is not None and norm > self.max_norm:
            nn.utils.clip_grads_with_norm_(self.masters.values(), self.max_norm, norm)
        self.adam.param_groups[0]["lr"] = learning_rate
        self.adam.step()
        self.adam.zero_grad(set_to_none=False)
        self._refresh_working_copies()
        return float(norm)

    @contextmanager
    def masters_in_model(self) -> Iterator[None]:
        """Let the model show its fp32 weights, so that saving it keeps every update."""
        copies = {name: parameter.data for name, parameter in self.working.items()}
        try:
            for name, parameter in self.working.items():
                parameter.data = self.masters[name]
            yield
        finally:
            for name, parameter in self.working.items():
                parameter.data = copies[name]

    def save(self, path: Path) -> None:
        save_file(self._state(), path)

    def load(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as saved:
                for name, tensor in self._state().items():
                    tensor.copy_(saved.get_tensor(name))
        except (OSError, SafetensorError) as error:
            raise UserError(f"the checkpoint {path} is damaged: {error}") from error
        self._refresh_working_copies()

    def _state(self) -> dict[str, Tensor]:
        return {
            f"{kind}/{name}": tensor
            for name, master in self.masters.items()
            for kind, tensor in {"weight": master, **self.adam.state[master]}.items()
        }

    def _refresh_working_copies(self) -> None:
        for name, parameter in self.working.items():
            parameter.data.copy_(self.masters[name])


def _collect(total: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
