"""LoRA: a frozen model with a trainable low-rank update, W + (α/r)·BA, in each linear layer of its blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.model.gpt import GPT
from minigpt.model.ops.linear import matmul
from minigpt.model.quantize import cast_head
from minigpt.model.store import compute_checksum

LORA_SCALE = 2.0  # α/r


class LoRALinear(nn.Module):
    """The frozen weight is stored in `dtype`, so that no step has to convert it."""

    def __init__(self, base: nn.Linear, rank: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(base.weight.to(dtype), requires_grad=False), base.bias
        bound = base.in_features**-0.5
        self.lora_a = nn.Parameter(torch.empty(rank, base.in_features).uniform_(-bound, bound))
        self.lora_b = nn.Parameter(torch.zeros(base.out_features, rank))
        self.is_enabled = True  # a reference model has its adapters off

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self.weight.dtype)
        y = (
            _LoRAMatmul.apply(rows, self.weight, self.lora_a, self.lora_b)
            if self.is_enabled
            else matmul(rows, self.weight.T)
        )
        y = y.unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _LoRAMatmul(torch.autograd.Function):
    """x·(W + scale·BA)ᵀ, with the low-rank terms accumulated in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        a, b = a.to(x.dtype), b.to(x.dtype)
        projected = x @ a.T
        ctx.save_for_backward(x, weight, a, b, projected)
        return matmul(x, weight.T).addmm_(projected, b.T, alpha=LORA_SCALE)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor]:
        x, weight, a, b, projected = ctx.saved_tensors
        grad_projected = (grad @ b).mul_(LORA_SCALE)
        grad_x = matmul(grad, weight).addmm_(grad_projected, a) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad_projected.T @ x, (projected.T @ grad).mul_(LORA_SCALE).T


class TokenTable(nn.Module):
    """A frozen embedding or head in which the rows `token_ids` have a trainable offset."""

    def __init__(self, table: Tensor, token_ids: Sequence[int], offsets: nn.Parameter | None) -> None:
        super().__init__()
        self.table, self.token_offsets = nn.Parameter(table, requires_grad=False), offsets
        self.token_ids: Tensor
        self.register_buffer("token_ids", torch.tensor(token_ids, dtype=torch.long), persistent=False)

    @property
    def weight(self) -> Tensor:
        if self.token_offsets is None:
            return self.table
        return self.table.index_add(0, self.token_ids, self.token_offsets.to(self.table.dtype))

    def forward(self, ids: Tensor) -> Tensor:
        x = F.embedding(ids, self.table)
        if self.token_offsets is None:
            return x
        return x + ((ids[..., None] == self.token_ids)[..., None] * self.token_offsets).sum(-2)


class LoRAAdapter:
    """Converts `model` in place for LoRA training, and merges its weights back into those of a plain GPT.

    The embedding and head rows `token_ids`, such as new chat tokens, are trained too.
    """

    def __init__(self, model: GPT, rank: int, dtype: torch.dtype, token_ids: Sequence[int] = ()) -> None:
        self.token_ids, is_tied = list(token_ids), model.config.tie_weights
        model.requires_grad_(False)
        self.base_checksum = compute_checksum("", model.named_parameters())
        # By layer, what the conversion to `dtype` rounded away. Merging adds it back.
        self.rounding_errors: dict[str, Tensor | None] = {}
        for name in [name for name, module in model.blocks.named_modules() if isinstance(module, nn.Linear)]:
            base: Any = model.blocks.get_submodule(name)
            model.blocks.set_submodule(name, layer := LoRALinear(base, rank, dtype))
            is_exact = base.weight.equal(layer.weight)
            self.rounding_errors[f"blocks.{name}"] = None if is_exact else base.weight - layer.weight

        def create_offsets() -> nn.Parameter | None:
            return nn.Parameter(torch.zeros(len(token_ids), model.config.n_embd)) if token_ids else None

        embedding, head = model.token_embedding.weight.detach(), model.head.weight.detach()
        self.untied_head = None if is_tied else head
        offsets = create_offsets()
        model.set_submodule("token_embedding", TokenTable(embedding, token_ids, offsets))
        head_offsets = offsets if is_tied else create_offsets()
        model.set_submodule("head", TokenTable(cast_head(head, dtype), token_ids, head_offsets))

    def merge_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the converted model's parameters, the fp32 state dict of a GPT that computes the same."""
        merged = dict(weights)
        for name, error in self.rounding_errors.items():
            weight = merged[f"{name}.weight"].to(torch.float32, copy=True)
            if error is not None:
                weight += error.to(weight.device)
            a, b = merged.pop(f"{name}.lora_a"), merged.pop(f"{name}.lora_b")
            merged[f"{name}.weight"] = weight.addmm_(b, a, alpha=LORA_SCALE)
        embedding = merged.pop("token_embedding.table")
        del merged["head.table"]
        for name, table in (("token_embedding", embedding), ("head", self.untied_head)):
            offsets = merged.pop(f"{name}.token_offsets", None)
            weight = merged["token_embedding.weight"] if table is None else table.to(embedding.device)
            if table is not None and offsets is not None:
                weight = weight.index_add(0, torch.tensor(self.token_ids, device=weight.device), offsets)
            merged[f"{name}.weight"] = weight
        return merged
