"""A task supplies what differs between training methods: the data, the objective and the validation."""

from minigpt.config import Config
from minigpt.config.factories import Factories
from minigpt.run_directory import RunDirectory
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.tasks.policy import GrpoTask, PpoTask
from minigpt.train.tasks.preference import DpoTask, RewardTask
from minigpt.train.tasks.rewards import RewardFunction
from minigpt.train.tasks.sft import SftTask
from minigpt.train.tasks.task import Task
from minigpt.train.tasks.text import TextTask

__all__ = ["RewardFunction", "Task", "TextTask", "create_task"]


def create_task(
    settings: Config,
    directory: RunDirectory,
    fingerprint: str,
    context: DistributedContext,
    factories: Factories,
    reward: str | RewardFunction | None,
) -> Task:
    arguments = settings, directory, fingerprint, context, factories
    match settings.finetune.method:
        case "sft":
            return SftTask(*arguments)
        case "dpo":
            return DpoTask(*arguments)
        case "reward":
            return RewardTask(*arguments)
        case "grpo":
            return GrpoTask(*arguments, reward)
        case "ppo":
            return PpoTask(*arguments, reward)
    return TextTask(*arguments)
