"""Train a GPT on your own text."""

# Lazy imports keep `import minigpt` from loading torch.
__lazy_modules__ = [
    "importlib.metadata",
    "minigpt.config",
    "minigpt.config.files",
    "minigpt.errors",
    "minigpt.evaluate",
    "minigpt.evaluate.reward_model",
    "minigpt.export",
    "minigpt.model",
    "minigpt.pipeline",
    "minigpt.report",
    "minigpt.sample",
    "minigpt.serve",
    "minigpt.sweeps",
    "minigpt.tokenizer",
]

from importlib.metadata import version as _get_version

from minigpt.config import GPTConfig
from minigpt.config.files import init
from minigpt.errors import Interrupted, UserError
from minigpt.evaluate import evaluate_model
from minigpt.evaluate.reward_model import RewardModel
from minigpt.export import export_model
from minigpt.model import GPT
from minigpt.pipeline import check, finetune, fit, inspect, plan, prepare, run, tokenize
from minigpt.report import compare_runs, write_report
from minigpt.sample import generate, load
from minigpt.serve import serve_models
from minigpt.sweeps import sweep
from minigpt.tokenizer import Tokenizer

__all__ = [
    "GPT",
    "GPTConfig",
    "Interrupted",
    "RewardModel",
    "Tokenizer",
    "UserError",
    "check",
    "compare_runs",
    "evaluate_model",
    "export_model",
    "finetune",
    "fit",
    "generate",
    "init",
    "inspect",
    "load",
    "plan",
    "prepare",
    "run",
    "serve_models",
    "sweep",
    "tokenize",
    "write_report",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return _get_version("minigpt")
    raise AttributeError(f"module 'minigpt' has no attribute '{name}'")
