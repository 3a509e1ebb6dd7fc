"""Sanity checks that detect a broken model, optimizer or dataset before training."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from minigpt.config import ResolvedTrainConfig
from minigpt.config.factories import OptimizerFactory
from minigpt.data import batches
from minigpt.model import GPT
from minigpt.model.custom import compute_logits, is_custom_model, use_eval_mode
from minigpt.results import Check
from minigpt.tokenizer import Tokenizer
from minigpt.train.custom.checks import check_saved_state, create_perturbed_copy
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.objectives import LanguageModelingObjective
from minigpt.train.state import TrainState
from minigpt.train.trainer import Trainer


def run_quick_checks(
    model: GPT, tokenizer: Tokenizer, windows: np.ndarray, context: DistributedContext, *, untrained: bool
) -> list[Check]:
    """`model` is on the CPU, and `windows` are some of the training data, (B, T + 1)."""
    vocabulary_check = _check_vocabulary(model, tokenizer, windows)
    if not vocabulary_check.passed:
        return [vocabulary_check]
    checks = [vocabulary_check, _check_label_shift(tokenizer, windows)]
    # Zero-initialized blocks would pass without a causal mask, so the check runs on another model.
    length = min(model.config.block_size, 96)
    if is_custom_model(model):
        probe = create_perturbed_copy(model)
        checks.append(check_saved_state(probe))
    else:
        overrides = {"n_layer": 1, "vocab_size": 2, "block_size": length, "n_hidden": 32}
        probe = GPT(model.config.model_copy(update=overrides))
    checks.append(_check_causal_mask(probe.to(context.device).eval(), length, context))
    return [*checks, _check_initial_loss(model, windows)] if untrained else checks


def _check_vocabulary(model: GPT, tokenizer: Tokenizer, windows: np.ndarray) -> Check:
    vocab_size, max_id = model.config.vocab_size, int(windows.max())
    passed = max_id < tokenizer.vocab_size <= vocab_size
    detail = (
        f"the tokenizer has {tokenizer.vocab_size:,} ids and the model {vocab_size:,}; "
        f"the data reaches {max_id:,}"
    )
    return Check("data and tokenizer", passed, detail + ("" if passed else ". Prepare the data again"))


def _check_label_shift(tokenizer: Tokenizer, windows: np.ndarray) -> Check:
    batch = batches.build_next_token_batch(windows)
    x, y = batch.input_ids, batch.labels
    passed = np.array_equal(y[:, :-1], x[:, 1:])
    pair = f"x = {tokenizer.decode(x[0, :12].tolist())!r}, y = {tokenizer.decode(y[0, :12].tolist())!r}"
    return Check("x/y shift", passed, pair if passed else f"the targets are not shifted by one token: {pair}")


def _check_causal_mask(probe: GPT, length: int, context: DistributedContext) -> Check:
    ids = torch.zeros(2, length, dtype=torch.long, device=context.device)
    ids[1, length // 2 + 1 :] = 1
    max_difference = 0.0
    for training in (True, False):  # training and inference use different kernels
        with torch.set_grad_enabled(training), context.autocast():
            original, changed = compute_logits(probe, ids)[:, : length // 2 + 1].detach()
        max_difference = max(max_difference, float((original - changed).abs().max()))
    if max_difference > 1e-4:
        return Check("causal mask", False, "a later token changes an earlier prediction: the mask is missing")
    return Check("causal mask", True, "later tokens do not change earlier predictions")


def _check_initial_loss(model: GPT, windows: np.ndarray) -> Check:
    batch = batches.build_next_token_batch(windows[:4, :33])
    with use_eval_mode(model):
        logits = compute_logits(model, torch.tensor(batch.input_ids))
    loss = float(F.cross_entropy(logits.flatten(0, 1), torch.tensor(batch.labels).flatten()))
    uniform_loss = math.log(model.config.vocab_size)
    detail = f"{loss:.2f}, where ln V is {uniform_loss:.2f}"
    # The initial logits have a std of 0.02·√width, which adds half their variance to the loss.
    if not loss < uniform_loss + 1 + 0.0002 * model.config.n_embd:
        return Check("first loss", False, f"{detail}: the initial weights are too large")
    if loss < min(uniform_loss - 1, uniform_loss / 2):
        return Check("first loss", False, f"{detail}: the targets leak into the inputs")
    return Check("first loss", True, detail)


def run_overfit_check(
    model: GPT,
    config: ResolvedTrainConfig,
    windows: np.ndarray,
    context: DistributedContext,
    optimizer_factory: OptimizerFactory | None = None,
) -> Check:
    """A correct model and optimizer can overfit one short sequence. This modifies `model`'s weights."""
    max_steps, target_loss = 400, 0.1
    lr = min(3e-3, 0.25 / model.config.n_embd)
    config = replace(config, lr=lr, min_lr=lr / 10, warmup_steps=10, compile=False, micro_batch_size=1)
    # A user's model may freeze parameters on purpose.
    weights = {
        name: each
        for name, each in model.named_parameters()
        if each.requires_grad or not is_custom_model(model)
    }
    initial_weights = {name: weight.detach().clone() for name, weight in weights.items()}
    trainer = Trainer(LanguageModelingObjective(model.eval()), config, context, 0, optimizer_factory)
    state = TrainState(max_steps)
    batch = batches.build_next_token_batch(windows[:1, :33])
    for step in range(max_steps):
        loss = float(trainer.run_train_step(batch, state).metric_values[0])
        if step >= 2 and not loss > target_loss:
            break
    frozen_names = [
        name for name, weight in weights.items() if torch.equal(weight.cpu(), initial_weights[name])
    ]
    detail = f"the loss is {loss:.3f} after {step + 1} steps"
    if frozen_names:
        detail += (
            f": {len(frozen_names)} of {len(initial_weights)} weights are frozen, such as {frozen_names[0]}"
        )
    elif not loss <= target_loss:
        detail += ": the gradients or the optimizer are broken"
    return Check("overfit one batch", loss <= target_loss and not frozen_names, detail)
