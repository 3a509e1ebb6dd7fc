"""The random initialization that each optimizer assumes."""

import torch
from torch import nn

from minigpt.config import GPTConfig
from minigpt.model import GPT


def initialize_model(config: GPTConfig, optimizer: str, seed: int) -> GPT:
    """An untrained model with the initialization that `optimizer` assumes, equal on every rank and device."""
    torch.manual_seed(seed)
    model = GPT(config)
    if optimizer == "muon":
        _initialize_for_muon(model)
    return model


def _initialize_for_muon(model: GPT) -> None:
    """Variance-preserving matrices, and zero for the output projections and an untied head."""
    for name, weight in model.blocks.named_parameters():
        if name.endswith("out.weight"):
            nn.init.zeros_(weight)
        elif weight.ndim == 2:
            nn.init.normal_(weight, std=weight.size(1) ** -0.5)
    if model.config.tie_weights:  # with a larger std, the first prediction would be the input token
        nn.init.normal_(model.token_embedding.weight, std=1 / model.config.n_embd)
    else:
        nn.init.zeros_(model.head.weight)
        # Small relative to its learning rate, so that a rare token's first update outweighs it.
        nn.init.normal_(model.token_embedding.weight, std=0.15)
