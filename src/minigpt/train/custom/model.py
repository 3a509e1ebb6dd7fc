"""Initializing a model from `model_factory`."""

from minigpt.config import ResolvedConfig
from minigpt.model import GPT
from minigpt.model.custom import (
    build_custom_model,
)
from minigpt.model.custom_facts import count_custom_parameters
from minigpt.train.planning.cost import count_parameters
from minigpt.train.weight_init import initialize_model

_BIGRAM_INIT_TENSORS = {"token_embedding.weight", "head.weight", "final_norm.weight"}


def initialize_run_model(config: ResolvedConfig) -> tuple[GPT, set[str]]:
    """An untrained model, and the names of the tensors that its factory initialized in its own way.

    The others still have the values of `GPT.__init__`. They get the initialization of a run without the
    factory, so that two runs with one seed differ only in what the factory changed.
    """
    baseline = initialize_model(config.model, config.train.optimizer, config.seed)
    if not (factory := config.factories.model_factory):
        return baseline, set()
    model = build_custom_model(factory, config.model, config.seed)
    defaults = build_custom_model(GPT, config.model, config.seed).state_dict()
    weights = model.state_dict()
    own_names = {
        name for name, weight in weights.items() if name not in defaults or not weight.equal(defaults[name])
    }
    for name, weight in baseline.state_dict().items():
        if name in weights and name not in own_names:
            weights[name].copy_(weight)
    return model, own_names


def find_bigram_conflicts(model: GPT, own_names: set[str]) -> set[str]:
    """The tensors that bigram initialization writes, and that the factory removed or initialized itself."""
    return _BIGRAM_INIT_TENSORS - (model.state_dict().keys() - own_names)


def count_run_parameters(config: ResolvedConfig) -> int:
    if factory := config.factories.model_factory:
        return sum(count_custom_parameters(build_custom_model(factory, config.model)).values())
    return sum(count_parameters(config.model).values())
