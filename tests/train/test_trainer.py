import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minigpt.config.resolved import finalize_config
from minigpt.config.schema import FIELDS, validate_config
from minigpt.data.batches import Batch, build_next_token_batch
from minigpt.train.distributed.context import DistributedContext, init_distributed
from minigpt.train.objectives import LanguageModelingObjective
from minigpt.train.objectives.negative_sampling import NegativeSampler
from minigpt.train.optimizers.muon import orthogonalize_matrices
from minigpt.train.optimizers.schedule import get_learning_rate
from minigpt.train.state import TrainState
from minigpt.train.trainer import Trainer
from minigpt.train.weight_init import initialize_model
from tests.processes import run_on_two_ranks

BATCH = build_next_token_batch(np.random.default_rng(0).integers(100, size=(6, 17)))
# Rows 0 to 2 have 3 labels in all, and rows 3 to 5 have 30, so micro-batches and ranks are very unequal.
MASKED_BATCH = Batch(
    BATCH.input_ids, np.where(np.arange(16) < np.c_[[0, 0, 3, 16, 1, 13]], BATCH.labels, -100)
)
RECIPES = pytest.mark.parametrize(
    "recipe",
    [{}, {"arch": "modern", "optimizer": "muon", "tie_weights": False}, {"optimizer": "muon"}],
    ids=str,
)


def build_config(**changes):
    values = {
        "n_layer": 2,
        "n_head": 2,
        "n_embd": 32,
        "block_size": 16,
        "batch_size": 6,
        "micro_batch_size": 6,
    }
    values |= {"warmup_steps": 0, "max_steps": 100, "compile": False, "eval_tokens": 1, "device": "cpu"}
    keys = {key.split(".")[-1]: key for key in FIELDS}
    return finalize_config(
        validate_config({keys[name]: value for name, value in (values | changes).items()}), vocab_size=100
    )


def build_trainer(dtype=torch.float32, context=None, **changes):
    config = build_config(**changes)
    sampler = NegativeSampler(np.arange(100), config.train.shortlist) if config.train.shortlist else None
    objective = LanguageModelingObjective(initialize_model(config.model, config.train.optimizer, 0), sampler)
    return Trainer(objective, config.train, context or DistributedContext(torch.device("cpu"), dtype), seed=0)


def run_steps(trainer, step_count=4, batch=BATCH):
    """The loss and the gradient norm of each step."""
    state = TrainState(trainer.config.max_steps)
    return torch.stack([trainer.run_train_step(batch, state).metric_values for _ in range(step_count)])


def run_textbook_loop(batch, step_count, **changes):
    config = build_config(**changes)
    model = initialize_model(config.model, "adamw", 0)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim >= 2], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer, metrics = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step in range(step_count):
        logits, _ = model(torch.tensor(batch.input_ids))
        loss = F.cross_entropy(logits.flatten(0, 1), torch.tensor(batch.labels).flatten())
        loss.backward()
        metrics.append(
            [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.grad_clip)]
        )
        for group in optimizer.param_groups:
            group["lr"] = get_learning_rate(step, config.train.max_steps, config.train)
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(metrics), model


def test_cosine_schedule():
    config = build_config(lr=1e-3, warmup_steps=100).train
    expected = {0: 1e-5, 49: 5e-4, 99: 1e-3, 100: 1e-3, 600: 5.5e-4, 1100: 1e-4, 5000: 1e-4}
    expected[350] = 1e-4 + 9e-4 * (1 + math.cos(math.pi / 4)) / 2
    assert {step: get_learning_rate(step, 1100, config) for step in expected} == pytest.approx(expected)


def test_warmup_stable_decay_schedule():
    config = build_config(schedule="wsd", lr=1, warmup_steps=10, decay_fraction=0.4).train
    expected = {0: 0.1, 9: 1, 30: 1, 60: 1, 80: 0.5, 99: 0.025}
    assert {step: get_learning_rate(step, 100, config) for step in expected} == pytest.approx(expected)


def test_labels_are_the_inputs_shifted_by_one():
    batch = build_next_token_batch(np.array([[5, 6, 7, 8]]))
    assert (batch.input_ids.tolist(), batch.labels.tolist()) == ([[5, 6, 7]], [[6, 7, 8]])


def test_steps_match_a_textbook_loop():
    trainer = build_trainer(grad_clip=0.5, warmup_steps=3)
    expected, model = run_textbook_loop(BATCH, 8, grad_clip=0.5, warmup_steps=3)
    torch.testing.assert_close(run_steps(trainer, 8), expected)
    torch.testing.assert_close(trainer.objective.model.head.weight, model.head.weight)


@pytest.mark.parametrize("micro_batch_size", [1, 2, 4, 6])
def test_a_masked_loss_is_the_same_for_any_micro_batch_size(micro_batch_size):
    actual = run_steps(build_trainer(micro_batch_size=micro_batch_size), batch=MASKED_BATCH)
    torch.testing.assert_close(actual, run_textbook_loop(MASKED_BATCH, 4)[0], atol=1e-5, rtol=1e-5)


def compute_masked_metrics_on_rank():
    with init_distributed(build_config(precision="fp32").settings.train) as context:
        rows = slice(3 * context.rank, 3 * context.rank + 3)
        batch, results = Batch(MASKED_BATCH.input_ids[rows], MASKED_BATCH.labels[rows]), []
        for parallel in ("ddp", "fsdp"):
            for size in (1, 2, 3):
                metrics = run_steps(
                    build_trainer(context=context, parallel=parallel, micro_batch_size=size), batch=batch
                )
                results.append([total / 2 for total in context.all_reduce_sum(metrics.flatten().tolist())])
        return results


def test_a_masked_loss_is_the_same_on_two_ranks():
    actual = torch.tensor(run_on_two_ranks(compute_masked_metrics_on_rank))
    expected = run_textbook_loop(MASKED_BATCH, 4)[0].flatten().expand(6, -1)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def test_a_batch_without_labels_has_zero_loss_and_gradient():
    assert not run_steps(build_trainer(), batch=Batch(BATCH.input_ids, np.full((6, 16), -100))).any()


@RECIPES
@pytest.mark.parametrize("shortlist", [None, 32])
@pytest.mark.parametrize("micro_batch_size", [1, 4])
def test_gradient_accumulation_equals_one_large_batch(recipe, shortlist, micro_batch_size):
    actual, expected = (
        run_steps(build_trainer(**recipe, shortlist=shortlist, micro_batch_size=size), batch=MASKED_BATCH)
        for size in (micro_batch_size, 6)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@RECIPES
def test_one_batch_is_overfitted(recipe):
    assert run_steps(build_trainer(**recipe, lr=5e-3, max_steps=200), 200)[-1, 0] < 0.1


@RECIPES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shortlist", [None, 32])
def test_mixed_precision_follows_fp32_and_keeps_fp32_weights(recipe, dtype, shortlist):
    mixed = build_trainer(dtype, **recipe, shortlist=shortlist, dropout=0.1)
    exact = build_trainer(**recipe, shortlist=shortlist, dropout=0.1)
    torch.testing.assert_close(run_steps(mixed), run_steps(exact), atol=0.03, rtol=0.03)
    assert {weight.dtype for weight in mixed.weights} == {torch.float32}


@RECIPES
def test_the_ema_follows_the_weights_and_does_not_affect_them(recipe):
    averaged, plain, expected = build_trainer(**recipe, average_steps=2), build_trainer(**recipe), {}
    for step in range(14):
        results = [trainer.run_train_step(BATCH, TrainState(100, step)) for trainer in (averaged, plain)]
        assert torch.equal(results[0].metric_values, results[1].metric_values)
        rate, weights = max(1 / 2, 8 / (8 + step)), plain.objective.model.state_dict()
        expected = {
            name: rate * weight + (1 - rate) * expected.get(name, 0) for name, weight in weights.items()
        }
    torch.testing.assert_close(averaged.get_eval_model().state_dict(), expected)


def test_activation_checkpointing_changes_nothing_even_with_dropout():
    checkpointed = run_steps(build_trainer(dropout=0.3, activation_checkpointing=True))
    assert torch.equal(checkpointed, run_steps(build_trainer(dropout=0.3)))


@RECIPES
@pytest.mark.parametrize("activation_checkpointing", [False, True])
def test_compilation_makes_one_graph_for_the_blocks_and_one_for_the_loss(
    recipe, activation_checkpointing, monkeypatch
):
    """What torch.compile traces is what a GPU runs."""
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=record_graph, fullgraph=True)
    )
    traced = build_trainer(**recipe, compile=True, activation_checkpointing=activation_checkpointing)
    actual, expected = (
        run_steps(trainer, batch=MASKED_BATCH) for trainer in (traced, build_trainer(**recipe))
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    traced.get_eval_model().eval()(torch.tensor(BATCH.input_ids[:2, :5]))
    assert len(graphs) == 2


@pytest.mark.parametrize("shape", [(3, 16, 48), (2, 48, 16)])
def test_orthogonalize_is_close_to_the_svd(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    projected = u.mT @ orthogonalize_matrices(x, torch.float32) @ vh.mT
    singular_values = projected.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(projected, singular_values.diag_embed(), atol=1e-4, rtol=0)
    assert singular_values.min() > 0.65 and singular_values.max() < 1.25


def test_an_overflow_in_one_optimizers_gradients_changes_no_weight():
    trainer = build_trainer(torch.float16, optimizer="muon", tie_weights=False)
    before = [weight.clone() for weight in trainer.weights]
    trainer.objective.model.token_embedding.weight.register_hook(lambda grad: grad * torch.inf)
    run_steps(trainer)
    assert all(map(torch.equal, before, trainer.weights)) and trainer.scaler.get_scale() < 2**16
