"""Settings of `minigpt finetune`."""

from typing import Annotated, Literal

from pydantic import Field

from minigpt.config.limits import Dimension
from minigpt.config.section import Auto, Section

PREFERENCE_METHODS, RL_METHODS = ("dpo", "reward"), ("grpo", "ppo")


class FinetuneConfig(Section):
    method: Literal["auto", "text", "sft", "dpo", "reward", "grpo", "ppo"] = "auto"
    """auto is text, sft or dpo according to the rows, or grpo if there is a reward."""
    lora_rank: Annotated[int, Field(ge=0, le=4096)] | Auto = "auto"
    """The rank of the LoRA adapters; 0 trains every weight."""
    max_length: Dimension | Auto = "auto"
    """The tokens at which a conversation is truncated. auto is the context, from 512 to 2,048."""
    beta: Annotated[float, Field(ge=0, le=100)] | Auto = "auto"
    """DPO's temperature (auto: 0.1), or the KL coefficient of ppo (0.05) and grpo (0)."""
    reward: str | None = None
    """For grpo and ppo: what --reward named. A function that is named here is never run."""
    group_size: Annotated[int, Field(ge=1, le=1024)] = 8
    """For grpo and ppo: completions of each prompt."""
    max_new_tokens: Dimension | Auto = "auto"
    """For grpo and ppo: the tokens at which a completion is cut off. auto is 32 on a CPU, else 256."""
    update_epochs: Annotated[int, Field(ge=1, le=100)] | Auto = "auto"
    """For grpo (auto: 1) and ppo (2): optimizer updates on each step's completions."""

    @property
    def has_conversations(self) -> bool:
        """Whether the data is rows of messages, and not a stream of text."""
        return self.method not in ("auto", "text")

    def get_lora_rank(self) -> int:
        """Zero unless `finetune` or the user has chosen LoRA."""
        return 0 if self.lora_rank == "auto" else self.lora_rank
