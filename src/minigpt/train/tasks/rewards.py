"""Rewards: the built-in ones, a reward model, or the user's function, behind one checked call."""

import inspect
import math
import numbers
import re
import runpy
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from minigpt.errors import UserError
from minigpt.evaluate.reward_model import RewardModel
from minigpt.evaluate.tasks.answers import find_last_number

type RewardFunction = Callable[..., Sequence[float]]
"""As in TRL: `(prompts, completions, **columns)`, each a list with an item for every completion."""

_FUNCTION_NAME = re.compile(r"(?P<path>.+\.py):(?P<name>\w+)|.+\(\)")


def _get_text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def score_exact_match(completions: list[Any], answer: list[Any]) -> list[float]:
    """1 if the completion is the answer, apart from letter case and surrounding white space."""
    pairs = zip(map(_get_text, completions), map(str, answer), strict=True)
    return [float(text.strip().casefold() == expected.strip().casefold()) for text, expected in pairs]


def score_numeric_match(completions: list[Any], answer: list[Any]) -> list[float]:
    """1 if the last number in the completion equals the last number in the answer."""
    expected = [
        Decimal(str(each)) if type(each) in (int, float) else find_last_number(str(each)) for each in answer
    ]
    if None in expected:
        raise UserError("numeric_match needs a number in the row's answer")
    pairs = zip(map(_get_text, completions), expected, strict=True)
    return [float(find_last_number(text) == number) for text, number in pairs]


BUILT_IN_REWARDS: dict[str, RewardFunction] = {
    "exact_match": score_exact_match,
    "numeric_match": score_numeric_match,
}


def load_reward(name: str | None, given: str | RewardFunction | None, device: str) -> RewardFunction:
    """`name` is finetune.reward. `given` is from the command line or Python, and only that may run code."""
    if callable(given):
        return given
    if name is None:
        raise UserError(
            "grpo and ppo need --reward: exact_match, numeric_match, a reward model or FILE.py:FUNCTION."
        )
    if name in BUILT_IN_REWARDS:
        return BUILT_IN_REWARDS[name]
    if not (match := _FUNCTION_NAME.fullmatch(name)):
        if name.endswith(".py"):
            raise UserError(f"Name the function in the file too: --reward {name}:FUNCTION")
        model = RewardModel(name, device=device)
        return lambda prompts, completions: model.score_replies(prompts[0], list(map(_get_text, completions)))
    if given != name or not match["path"]:
        raise UserError(f"A config never runs code. Give the reward {name} again, with --reward or reward=.")
    try:
        function: RewardFunction = runpy.run_path(str(Path(match["path"]).expanduser()))[match["name"]]
    except Exception as error:  # whatever the user's file raises
        raise UserError(f"Cannot load the reward {name}: {type(error).__name__}: {error}") from error
    return function


def compute_rewards(
    function: RewardFunction, columns: dict[str, Any], texts: list[str], ids: list[list[int]], location: str
) -> list[float]:
    """The rewards of one row's completions. They are messages if the row's prompt is, as in TRL."""
    is_plain_text = isinstance(columns["prompt"], str)
    arguments = {name: [value] * len(texts) for name, value in columns.items()}
    arguments |= {"prompts": arguments.pop("prompt"), "completion_ids": ids}
    arguments["completions"] = [
        text if is_plain_text else [{"role": "assistant", "content": text}] for text in texts
    ]
    try:
        parameters = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            by_lower_name = {name.strip().lower(): value for name, value in arguments.items()} | arguments
            arguments = {name: by_lower_name[name] for name in parameters if name in by_lower_name}
        result: Any = function(**arguments)
        rewards = result.tolist() if hasattr(result, "tolist") else list(result)
        if len(rewards) != len(texts):
            raise ValueError(f"it returned {len(rewards)} rewards for {len(texts)} completions")
        rewards = [reward.item() if hasattr(reward, "item") else reward for reward in rewards]
        if not all(isinstance(reward, numbers.Real) and math.isfinite(reward) for reward in rewards):
            raise ValueError(f"it returned {str(rewards)[:200]}, and each must be a finite number")
    except Exception as error:  # whatever the user's function raises
        raise UserError(
            f"The reward failed on {location}: {type(error).__name__}: {error}. The row's fields are: "
            f"{', '.join(columns)[:300]}. Checkpoints are kept: after a repair, the same command resumes."
        ) from error
    return list(map(float, rewards))
