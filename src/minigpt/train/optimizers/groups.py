"""The parameter groups of each recipe: AdamW alone, or Muon for the hidden matrices and AdamW for the rest.

The learning rate of each parameter group is the schedule's times the group's `lr_multiplier`.
"""

from typing import Any

import torch
from torch import nn

from minigpt.config import ResolvedTrainConfig
from minigpt.model import GPT
from minigpt.train.optimizers.adamw import AdamW
from minigpt.train.optimizers.base import Optimizer, ParameterGroup
from minigpt.train.optimizers.muon import Muon
from minigpt.train.optimizers.sparse_rmsprop import SparseRMSProp

BETAS = {"adamw": (0.9, 0.95), "muon": (0.6, 0.99)}

# The multipliers under Muon, set so that lr=1e-3 suits both optimizers. They follow μP: the hidden matrices
# and the embedding keep their learning rate at any width, and the head's falls as 1/width.
HIDDEN_LR_MULTIPLIER = 25.0
EMBEDDING_LR_MULTIPLIER = 150.0
HEAD_LR_MULTIPLIER_TIMES_WIDTH = 700.0
VECTOR_LR_MULTIPLIER = 10.0
# With sparse updates the vocabulary is large, so it is the embedding and the head that overfit.
SPARSE_EMBEDDING_LR_MULTIPLIER = 40.0
SPARSE_HEAD_LR_MULTIPLIER_TIMES_WIDTH = 400.0
SPARSE_HIDDEN_DECAY_FRACTION = 0.25


def build_optimizers(model: GPT, config: ResolvedTrainConfig, dtype: torch.dtype) -> list[Optimizer]:
    def build_group(weights: list[Any], lr_multiplier: float, weight_decay: float) -> ParameterGroup:
        # The decay is multiplied by the group's learning rate. This division equalizes the groups.
        return {
            "params": weights,
            "lr_multiplier": lr_multiplier,
            "weight_decay": weight_decay / lr_multiplier,
        }

    decay, betas = config.weight_decay, BETAS[config.optimizer]
    matrices = [weight for weight in model.parameters() if weight.requires_grad and weight.ndim >= 2]
    vectors = [weight for weight in model.parameters() if weight.requires_grad and weight.ndim < 2]
    if config.optimizer == "adamw":
        return [AdamW([build_group(matrices, 1, decay), build_group(vectors, 1, 0)], betas)]

    hidden = [weight for weight in model.blocks.parameters() if weight.ndim == 2]
    embeddings = [module.weight for module in model.children() if isinstance(module, nn.Embedding)]
    # A tied embedding is also the head, and needs the head's learning rate.
    inputs, head = ([], embeddings) if model.config.tie_weights else (embeddings, [model.head.weight])
    assigned = {*hidden, *inputs, *head}
    unassigned = [weight for weight in matrices if weight not in assigned]  # of a user's model
    muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    width = model.config.n_embd
    others = [
        build_group(vectors, VECTOR_LR_MULTIPLIER, 0),
        build_group(unassigned, VECTOR_LR_MULTIPLIER, decay),
    ]
    if config.sparse_updates:
        hidden_group = build_group(hidden, HIDDEN_LR_MULTIPLIER, decay * SPARSE_HIDDEN_DECAY_FRACTION)
        tables = [
            build_group(inputs, SPARSE_EMBEDDING_LR_MULTIPLIER, decay),
            build_group(head, SPARSE_HEAD_LR_MULTIPLIER_TIMES_WIDTH / width, decay),
        ]
        return [Muon([hidden_group], muon_dtype), SparseRMSProp(tables), AdamW(others, betas)]
    tables = [
        build_group(inputs, EMBEDDING_LR_MULTIPLIER, decay),
        build_group(head, HEAD_LR_MULTIPLIER_TIMES_WIDTH / width, decay),
    ]
    return [
        Muon([build_group(hidden, HIDDEN_LR_MULTIPLIER, decay)], muon_dtype),
        AdamW(tables + others, betas),
    ]
