"""What is saved with a user's model, so that loading it can tell whether its factory has changed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from minigpt.model.custom import (
    compute_logits,
    generate_test_ids,
    get_model_factory,
    rebuild_model,
    use_eval_mode,
)
from minigpt.model.gpt import GPT

_REFERENCE_LENGTH = 256


_MAX_REFERENCE_ERROR = 2e-4  # the mean, in nats; fp32 rounding differs between CPUs by about 1e-5


def count_custom_parameters(model: GPT) -> dict[str, int]:
    """The counts of `planning.cost.count_parameters`, by the parameters' names, and `other` for the rest."""
    markers = {"norms": "norm", "attention": ".attention.", "mlp": ".mlp."}
    markers |= {name: f"{name}.weight" for name in ("token_embedding", "position_embedding", "head")}
    counts = dict.fromkeys([*markers, "other"], 0)
    for name, parameter in model.named_parameters():
        counts[next((key for key, marker in markers.items() if marker in name), "other")] += parameter.numel()
    return counts


def describe_custom_model(model: GPT) -> dict[str, Any]:
    """The facts to save with the weights. A built-in model has none."""
    if not get_model_factory(model):
        return {}
    cpu_model = model if model.head.weight.is_cpu else rebuild_model(model, model.state_dict())
    return {
        "parameters": count_custom_parameters(model),
        "reference_log_probs": [round(value, 6) for value in _compute_reference_output(cpu_model).tolist()],
    }


def matches_reference_output(model: GPT, facts: Mapping[str, Any]) -> bool:
    """Whether `model` computes what the saved model did. Equal names and shapes would not show that."""
    expected, actual = torch.tensor(facts.get("reference_log_probs", [])), _compute_reference_output(model)
    return actual.shape == expected.shape and bool((actual - expected).abs().mean() <= _MAX_REFERENCE_ERROR)


def _compute_reference_output(model: GPT) -> Tensor:
    """At each position of a fixed sequence, the highest log-probability and that of the input token."""
    ids = generate_test_ids(model, 1, _REFERENCE_LENGTH)
    with use_eval_mode(model):
        log_probs = compute_logits(model, ids).log_softmax(-1)
    return torch.cat(
        [log_probs.amax(-1).flatten(), log_probs.gather(-1, ids[..., None]).flatten()]
    ).nan_to_num()
