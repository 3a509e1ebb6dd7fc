"""The check that a model from `model_factory` can be saved and resumed."""

import torch

from minigpt.model import GPT
from minigpt.model.custom import (
    compute_logits,
    generate_test_ids,
    rebuild_model,
    use_eval_mode,
)
from minigpt.model.verify import is_close
from minigpt.results import Check

_TEST_LENGTH = 96


def create_perturbed_copy(model: GPT) -> GPT:
    """A copy in which no zero-initialized parameter hides the branch that it scales."""
    copy, generator = rebuild_model(model, model.state_dict()), torch.Generator().manual_seed(0)
    for parameter in copy.parameters():
        std = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.5
        parameter.detach().add_(torch.randn(parameter.shape, generator=generator), alpha=std / 2)
    return copy


def check_saved_state(probe: GPT) -> Check:
    """Loading a model calls its factory again, and restores only the `state_dict`."""
    copy, ids = rebuild_model(probe, probe.state_dict(), seed=1), generate_test_ids(probe, 1, _TEST_LENGTH)
    with use_eval_mode(probe), use_eval_mode(copy):
        passed = is_close(compute_logits(copy, ids), compute_logits(probe, ids))
    if passed:
        return Check("saved state", True, "a new model with the same state_dict gives the same logits")
    return Check(
        "saved state",
        False,
        "a new model with the same state_dict gives other logits. Hold submodules in nn.ModuleList and "
        "random tensors in register_buffer, and use no randomness in eval mode",
    )
