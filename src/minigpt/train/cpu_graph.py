"""The forward and backward pass of a small model on a CPU, as a graph that is replayed at every step."""

__lazy_modules__ = ["minigpt.model.ops.cpu.graph"]

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from minigpt.config import GPTConfig, ResolvedTrainConfig
from minigpt.data.batches import Batch
from minigpt.model.ops.cpu.graph import CpuGraph, ReplayError
from minigpt.train.objectives import Metrics
from minigpt.train.state import TrainState

MIN_STEPS = 100  # the capture takes as long as several steps
MAX_ACTIVATIONS = 2**21  # tokens x width. In a larger pass the overhead is a small fraction.


def should_use_cpu_graph(
    batch: Batch[Tensor], model: GPTConfig, config: ResolvedTrainConfig, state: TrainState
) -> bool:
    """The shape of a packed batch varies, and several micro-batches would add up sparse gradients."""
    is_single_pass = not batch.micro_batch_ends and len(batch.labels) <= config.micro_batch_size
    is_small = batch.labels.numel() * model.n_embd <= MAX_ACTIVATIONS
    return is_single_pass and is_small and state.total_steps >= MIN_STEPS


class CpuGraphRunner:
    """Its results equal those of `accumulate_gradients` bit for bit. Where they might not, it calls that."""

    def __init__(
        self, accumulate_gradients: Callable[[Batch[Tensor], Tensor], Metrics], weights: Sequence[Tensor]
    ) -> None:
        self._accumulate_gradients, self._weights = accumulate_gradients, weights
        self._graph: CpuGraph | None = None
        self._is_disabled = False

    def accumulate_gradients(self, batch: Batch[Tensor], loss_scale: float) -> Metrics:
        """The weights must have no gradients yet."""
        inputs, rng_state = [*batch.list_arrays(), torch.tensor(loss_scale)], torch.get_rng_state()
        if not (self._graph or self._is_disabled):
            self._graph = self._capture_graph(batch, inputs)
        if self._graph:
            with suppress(ReplayError):
                outputs = iter(self._graph.replay_calls(inputs))
                for weight in self._weights_with_gradients:
                    weight.grad = next(outputs)
                return dict(zip(self._metric_names, outputs, strict=True))
        self._graph, self._is_disabled = None, True
        torch.set_rng_state(rng_state)
        return self._accumulate_gradients(batch, inputs[-1])

    def _capture_graph(self, batch: Batch[Tensor], inputs: list[Tensor]) -> "CpuGraph | None":
        """None if a replay on other inputs differs from an eager pass, as an edited model's may."""

        def compute_gradients(*tensors: Tensor) -> list[Tensor]:
            remaining = iter(tensors)
            metrics = self._accumulate_gradients(batch.map_arrays(lambda _: next(remaining)), *remaining)
            self._metric_names = tuple(metrics)
            self._weights_with_gradients = [weight for weight in self._weights if weight.grad is not None]
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            for weight in self._weights:
                weight.grad = None
            return [*gradients, *metrics.values()]

        with torch.random.fork_rng(devices=[]):
            graph = CpuGraph(compute_gradients, [tensor.roll(1) for tensor in inputs])
        with _perturb_zeros(self._weights), suppress(ReplayError):
            with torch.random.fork_rng(devices=[]):
                expected = compute_gradients(*inputs)
            with torch.random.fork_rng(devices=[]):
                if all(map(_are_equal, graph.replay_calls(inputs), expected)):
                    return graph
        return None


@contextmanager
def _perturb_zeros(weights: Sequence[Tensor]) -> Iterator[None]:
    """A zero-initialized weight would hide the gradients of all that precedes it from a comparison."""
    originals = [(weight.detach(), weight.detach().clone()) for weight in weights if not weight.all()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight, _ in originals:
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=0.02)
        yield
    finally:
        for weight, original in originals:
            weight.copy_(original)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a._values().equal(b._values()) and a._indices().equal(b._indices()) if a.is_sparse else a.equal(b)
