"""How the model is trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from minigpt.config.limits import (
    MAX_COEFFICIENT,
    MAX_STEPS,
    MAX_VOCAB_SIZE,
    Coefficient,
    Dimension,
    StepCount,
    StringList,
    TokenCount,
)
from minigpt.config.section import Auto, Section

DEFAULT_MAX_STEPS = 5000


class TrainConfig(Section):
    max_steps: StepCount | None = None
    """Optimizer steps. If unset, they follow from epochs or minutes; without those, 5,000."""
    minutes: Annotated[float, Field(gt=0, le=365 * 24 * 60)] | None = None
    """The time for compiling, steps and evaluation. It sets max_steps, which wsd recalibrates once."""
    epochs: Annotated[float, Field(gt=0, le=100_000)] | None = None
    """Passes over the training split: another way to set max_steps."""
    batch_size: Dimension = 32
    """Sequences (in sft, conversations) per optimizer step, over all ranks."""
    micro_batch_size: Dimension | Auto = "auto"
    """Sequences per forward pass on one rank. Gradient accumulation completes the batch."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """muon is Muon for the hidden matrices and AdamW for the rest, with μP learning rates."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warmup: cosine decay, or a constant rate and then linear decay (warmup-stable-decay)."""
    lr: Annotated[float, Field(gt=0, le=MAX_COEFFICIENT)] = 1e-3
    """The peak learning rate."""
    min_lr: Coefficient | None = None
    """The final learning rate. By default lr / 10 for cosine, and zero for wsd."""
    warmup_steps: Annotated[int, Field(ge=0, le=MAX_STEPS)] = 200
    """Steps of linear warmup to lr."""
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.7
    """For wsd: the fraction of the steps in the decay phase."""
    weight_decay: Coefficient = 0.1
    """Decoupled weight decay: each step multiplies the matrices by 1 - learning rate x this."""
    grad_clip: Coefficient = 1.0
    """The maximum gradient norm; 0 disables gradient clipping."""
    average_steps: StepCount | None = None
    """Evaluate and save an exponential moving average (EMA) of the weights over about this many steps."""
    shortlist: Annotated[int, Field(ge=16, le=MAX_VOCAB_SIZE)] | None = None
    """The sampled softmax size: ids per training step. Evaluation uses the full softmax."""
    prime_tokens: TokenCount | None = None
    """For muon and an untied head: initialize the embedding and head from bigrams in this many tokens."""
    sparse_updates: bool = False
    """For muon, an untied head and a shortlist: update only the embedding and head rows that a step uses."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of matrix multiplications. auto is bf16 where the hardware supports it."""
    compile: bool | Auto = "auto"
    """Use torch.compile. auto does if the run is long enough to amortize the compilation."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """With several ranks: replicate the model (DDP), or shard it (FSDP2)."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: less memory for about a third more time."""
    eval_interval: StepCount = 250
    """Steps between evaluations."""
    eval_tokens: TokenCount | Auto = "auto"
    """Validation tokens in a periodic evaluation. The final evaluation covers the whole split."""
    tasks: StringList = Field(default=[])
    """Task files, directories, globs or URLs to score at every evaluation."""
    task_limit: Dimension | None = None
    """Score at most this many evenly spaced rows of each task."""
    hellaswag: str | None = None
    """A HellaSwag file to score at every evaluation."""
    checkpoint_interval: StepCount = 250
    """Steps between checkpoints."""
    keep_checkpoints: StepCount = 2
    """How many of the newest checkpoints stay on disk."""
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default=[])
    """Where to send the metrics, besides metrics.jsonl."""
    init_from: str | None = None
    """A model to fine-tune, with its own architecture and tokenizer."""

    @model_validator(mode="after")
    def _validate_min_lr(self) -> Self:
        if self.min_lr is not None and self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) must not be above lr ({self.lr})")
        return self

    def can_prime(self, *, tie_weights: bool) -> bool:
        """Whether `prime_tokens` applies: it needs Muon's weight scales and an untrained, untied head."""
        return self.optimizer == "muon" and not tie_weights and not self.init_from

    def can_update_sparsely(self, vocab_size: int, *, tie_weights: bool) -> bool:
        return self.optimizer == "muon" and not tie_weights and bool(self.get_shortlist(vocab_size))

    def get_shortlist(self, vocab_size: int) -> int | None:
        """The sampled-softmax size, or None if training uses the whole vocabulary."""
        return self.shortlist if self.shortlist and self.shortlist < vocab_size else None
