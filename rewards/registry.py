"""From the `rewards` section of a config to functions, with their options checked."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from pydantic import create_model

from grpo.errors import UserError, suggestion
from grpo.rewards.accuracy import accuracy
from grpo.rewards.baselines import arora_zanette, dast, kimi, lcpo_exact, lcpo_max, shorter_better
from grpo.rewards.length import length
from grpo.rewards.pear import pear
from grpo.rewards.reflection import reflection
from grpo.settings import Settings

_BASELINES = (kimi, lcpo_exact, lcpo_max, shorter_better, arora_zanette, dast)
BUILT_IN: dict[str, Callable] = {
    reward.__name__: reward for reward in (accuracy, pear, length, reflection, *_BASELINES)
}


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A reward's options, checked and with defaults filled in. No user's code is imported."""
    if ":" in name:
        weight = {"weight": options["weight"]} if "weight" in options else {}
        return dict(options) | _options_model(None)(**weight).model_dump()
    if name not in BUILT_IN:
        hint = suggestion(name, BUILT_IN)
        raise UserError(f"unknown reward {name!r}. {hint} Your own is written module:function.")
    return _options_model(BUILT_IN[name])(**options).model_dump()


def find_reward(name: str) -> Callable:
    if name in BUILT_IN:
        return BUILT_IN[name]
    module_name, _, attribute = name.partition(":")
    # As under `python -m`, whichever way the program was started.
    if sys.path[0] != os.getcwd():
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"reward {name}: cannot import {module_name!r} ({cause})") from error
    if not hasattr(module, attribute):
        functions = [key for key, value in vars(module).items() if callable(value)]
        hint = suggestion(attribute, functions)
        raise UserError(f"reward {name}: {module_name} has no {attribute!r}. {hint}")
    return getattr(module, attribute)


@cache
def _options_model(reward: Callable | None) -> type[Settings]:
    """A built-in reward's keyword arguments are its settings."""
    parameters = inspect.signature(reward).parameters.values() if reward else []
    fields: dict[str, Any] = {
        p.name: (p.annotation, p.default) for p in parameters if p.kind is p.KEYWORD_ONLY
    }
    return create_model("RewardOptions", __base__=Settings, weight=(float, 1.0), **fields)
