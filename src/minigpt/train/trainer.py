"""One optimizer step: forward and backward with gradient accumulation, clipping, and the update."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minigpt.config import ResolvedTrainConfig
from minigpt.config.factories import OptimizerFactory
from minigpt.data.batches import Batch
from minigpt.model import GPT
from minigpt.model.custom import is_custom_model, rebuild_model
from minigpt.model.score_head import SCORE_WEIGHT, attach_score_head
from minigpt.model.store import build_empty_model
from minigpt.train.cpu_graph import CpuGraphRunner, should_use_cpu_graph
from minigpt.train.cuda_graph import CudaGraphRunner, can_use_cuda_graph
from minigpt.train.custom.optimizer import CustomOptimizers
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.distributed.dtensor import gather_full_tensor
from minigpt.train.distributed.parallelize import is_sharded, parallelize_module, set_gradient_sync
from minigpt.train.objectives import Metrics, Objective
from minigpt.train.optimizers.ema import WeightEMA
from minigpt.train.optimizers.groups import build_optimizers
from minigpt.train.optimizers.schedule import get_learning_rate
from minigpt.train.optimizers.sparse_rmsprop import coalesce_gradient
from minigpt.train.state import TrainState


class StepResult(NamedTuple):
    lr: float
    target_count: int
    """Over all ranks."""
    metric_names: tuple[str, ...]
    """`loss`, the objective's own metrics, and `grad_norm`."""
    metric_values: Tensor
    """Still on the device. Their mean over the ranks is the step's value."""


class Trainer:
    def __init__(
        self,
        objective: Objective,
        config: ResolvedTrainConfig,
        context: DistributedContext,
        seed: int,
        optimizer_factory: OptimizerFactory | None = None,
    ) -> None:
        self.objective, self.config, self.context, self.seed = objective, config, context, seed
        self.parallel_objective = parallelize_module(objective, config, context)
        self.weights = [weight for weight in objective.parameters() if weight.requires_grad]
        custom = CustomOptimizers(optimizer_factory, objective.model, config) if optimizer_factory else None
        self.optimizers: list[Any] = (
            custom.optimizers if custom else build_optimizers(objective.model, config, context.dtype)
        )
        self.custom_optimizers = custom
        # DDP, FSDP2, torch.compile and CUDA graphs need dense gradients, which SparseRMSProp also accepts.
        is_plain = (
            context.device.type == "cpu" and context.world_size == 1 and self.parallel_objective is objective
        )
        if config.sparse_updates and is_plain and not custom:
            objective.enable_sparse_gradients()
        self.ema = WeightEMA(self.weights, config.average_steps) if config.average_steps else None
        # Loss scaling keeps small fp16 gradients from underflowing. In other formats it is disabled.
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=context.dtype == torch.float16)
        # A replayed graph would skip the Python in the user's code.
        is_built_in = not (custom or is_custom_model(objective.model))
        self.cuda_graph = CudaGraphRunner() if is_built_in and can_use_cuda_graph(config, context) else None
        is_replayable = is_plain and is_built_in and not (objective.adapter or self.scaler.is_enabled())
        self.cpu_graph = CpuGraphRunner(self._accumulate_gradients, self.weights) if is_replayable else None
        self._metric_names: tuple[str, ...] = ()

    def run_train_step(self, batch: Batch[np.ndarray], state: TrainState) -> StepResult:
        """Update the weights from this rank's `batch`, and advance `state` by one step."""
        # All randomness is a function of the seed and the step, so a checkpoint needs no generator state.
        rng = np.random.default_rng([self.seed, state.step])
        self._seed_dropout(int(rng.integers(2**62)) + self.context.rank)
        batch = self.objective.add_random_inputs(batch, rng)

        # DDP and FSDP2 average gradients over the ranks, so each divides by the mean count per rank.
        mean_target_count = self.context.all_reduce_mean(self.objective.count_targets(batch))
        loss_scale = 1 / (mean_target_count or 1)
        lr = get_learning_rate(state.step, state.total_steps, self.config)
        tensors = batch.map_arrays(self._copy_to_device)
        if self.cuda_graph and not batch.micro_batch_ends:  # the shape of a packed batch varies
            values = self.cuda_graph.run_step(self._run_device_step, tensors, lr, loss_scale)
        elif self.cpu_graph and should_use_cpu_graph(
            tensors, self.objective.model.config, self.config, state
        ):
            values = self._finish_step(self.cpu_graph.accumulate_gradients(tensors, loss_scale), lr)
        else:
            for _ in range(self.objective.update_count):  # the metrics are those of the last update
                values = self._run_device_step(tensors, lr, loss_scale)
        if batch.metrics:
            values = torch.cat([values, values.new_tensor(list(map(float, batch.metrics.values())))])
        if self.ema:
            self.ema.update_averages(state.step)
        state.step += 1
        return StepResult(
            lr,
            round(mean_target_count * self.context.world_size),
            (*self._metric_names, *batch.metrics),
            values,
        )

    def _run_device_step(
        self, batch: Batch[Tensor], lr: float | Tensor, loss_scale: float | Tensor
    ) -> Tensor:
        """All device work of a step. A CUDA graph can capture it, because it never reads a tensor's value."""
        return self._finish_step(self._accumulate_gradients(batch, loss_scale), lr)

    def _finish_step(self, metrics: Metrics, lr: float | Tensor) -> Tensor:
        metrics["grad_norm"] = self._update_weights(lr)
        self._metric_names = tuple(metrics)
        return torch.stack(list(metrics.values()))

    def _accumulate_gradients(self, batch: Batch[Tensor], loss_scale: float | Tensor) -> Metrics:
        """Gradient accumulation: a forward and a backward pass for each micro-batch."""
        totals: Metrics = {}
        micro_batches = batch.split_micro_batches(self.config.micro_batch_size)
        for micro_batch in micro_batches:
            with set_gradient_sync(self.parallel_objective, micro_batch is micro_batches[-1]):
                with self.context.autocast():
                    loss, metrics = self.parallel_objective(micro_batch)
                self.scaler.scale(loss * loss_scale).backward()
            for name, value in {"loss": loss, **metrics}.items():
                totals[name] = totals.get(name, 0) + value.detach() * loss_scale
        return totals

    def _update_weights(self, lr: float | Tensor) -> Tensor:
        """Gradient clipping and the optimizer steps. Returns the gradient norm before clipping."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        gradients = [coalesce_gradient(weight) for weight in self.weights if weight.grad is not None]
        grad_norm = gather_full_tensor(torch.nn.utils.get_total_norm(gradients))
        # On a CPU, reading the norm is free and can save a pass over the gradients. A GPU would synchronize.
        if self.config.grad_clip and (not grad_norm.is_cpu or grad_norm > self.config.grad_clip):
            torch.nn.utils.clip_grads_with_norm_(self.weights, self.config.grad_clip, grad_norm)
        # Skip all optimizer steps if `grad_norm` is not finite: clipping has spread an overflow to every one.
        has_overflow = self.scaler.is_enabled() and not grad_norm.isfinite()
        for optimizer in [] if has_overflow else self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_multiplier"]
            self.scaler.step(optimizer)
        self.scaler.update()
        for weight in self.weights:
            weight.grad = None
        return grad_norm

    def _seed_dropout(self, seed: int) -> None:
        if self.context.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.get_device_module(self.context.device).manual_seed(seed)

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.context.device.type == "cuda":  # from pinned memory, the copy is asynchronous
            return tensor.pin_memory().to(self.context.device, non_blocking=True)
        return tensor.to(self.context.device)

    def get_eval_model(self) -> GPT:
        """A plain GPT for evaluating and saving: the EMA if there is one, unsharded, with LoRA merged."""
        model, adapter = self.objective.model, self.objective.adapter
        if not (self.ema or adapter or is_sharded(self.config, self.context)):
            return model
        weights = self.gather_eval_weights()
        if is_custom_model(model):
            return rebuild_model(model, weights).to(self.context.device)
        with torch.device("meta"):
            eval_model = build_empty_model(model.config)
        if SCORE_WEIGHT in weights:
            attach_score_head(eval_model)
        eval_model.load_state_dict(adapter.merge_weights(weights) if adapter else weights, assign=True)
        return eval_model

    def gather_eval_weights(self, *, trainable_only: bool = False) -> dict[str, Tensor]:
        """The model's parameters or their EMA, unsharded. Every rank must call this."""
        averages = self.ema.averages if self.ema else {}
        return {
            name: gather_full_tensor(averages.get(weight, weight).detach())
            for name, weight in self.objective.model.named_parameters(remove_duplicate=False)
            if weight.requires_grad or not trainable_only
        }
