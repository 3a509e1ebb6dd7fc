"""Logging to TensorBoard or Weights & Biases. Only numbers are sent: no samples, and no paths."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import xxhash

from minigpt.config import Config
from minigpt.errors import import_extra
from minigpt.run_directory import EVENT_FILE_SUFFIX, Row

Tracker = Callable[[Row], None]


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        import_extra(name, name)


def open_trackers(stack: ExitStack, directory: Path, config: Config, step: int) -> list[Tracker]:
    """Trackers for a run that continues after `step`. They close with `stack`."""
    openers = {"tensorboard": _open_tensorboard, "wandb": _open_wandb}
    return [openers[name](stack, directory, config, step) for name in config.train.trackers]


def _select_numeric_values(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def _open_tensorboard(stack: ExitStack, directory: Path, config: Config, step: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter  # an optional extra

    writer = stack.enter_context(
        SummaryWriter(directory / "tensorboard", purge_step=step + 1, filename_suffix=EVENT_FILE_SUFFIX)
    )

    def log_row(row: Row) -> None:
        for name, value in _select_numeric_values(row).items():
            if name != "step":
                writer.add_scalar(name, value, row["step"])

    return log_row


def _open_wandb(stack: ExitStack, directory: Path, config: Config, step: int) -> Tracker:
    import wandb  # an optional extra

    settings = {key: value for key, value in config.to_flat_dict().items() if isinstance(value, int | float)}
    run_id = xxhash.xxh3_64_hexdigest(f"{directory.resolve()} {config.seed} {config.model}".encode())
    # By default wandb uploads the console output and the command line, which contain samples and paths.
    privacy_settings = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False)
    run = wandb.init(
        name=directory.name,
        id=run_id,
        resume="allow",
        dir=directory,
        config=settings,
        settings=privacy_settings,
    )
    stack.callback(run.finish)
    # wandb's own step counter is monotonic, but a resumed run repeats steps.
    run.define_metric("*", step_metric="step")
    return lambda row: run.log(_select_numeric_values(row))
