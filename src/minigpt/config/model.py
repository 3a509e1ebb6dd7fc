"""The architecture and size of the model. `arch` is a preset; all other code reads the explicit fields."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from minigpt.config.limits import Dimension, VocabSize
from minigpt.config.section import Section

# The fields that change neither the shape nor the meaning of a weight, so that a fine-tune can set them.
ADJUSTABLE = ("block_size", "dropout", "embedding_dropout")

ARCH_PRESETS: dict[str, dict[str, Any]] = {
    "gpt2": {"norm": "layernorm", "position_encoding": "learned", "mlp": "gelu", "qk_norm": False},
    "modern": {"norm": "rmsnorm", "position_encoding": "rope", "mlp": "swiglu", "qk_norm": True},
}
_DEFAULT_ROPE = {"rope_theta": 10_000.0, "rope_scaling": "none"}

HeadCount = Annotated[int, Field(gt=0, le=4096)]
HeadDim = Annotated[int, Field(gt=0, le=65_536)]
Norm = Literal["layernorm", "rmsnorm"]
PositionEncoding = Literal["learned", "rope"]
MlpKind = Literal["gelu", "swiglu"]
RopeScaling = Literal["none", "linear", "llama3"]
RopeTheta = Annotated[float, Field(ge=1, le=1_000_000_000_000)]
RopeFactor = Annotated[float, Field(gt=0, le=1_000_000)]


class ModelConfig(Section):
    arch: Literal["gpt2", "modern"] = "gpt2"
    """A preset. gpt2: LayerNorm, learned positions, GELU. modern: RMSNorm, RoPE, QK-norm, SwiGLU."""
    n_layer: Annotated[int, Field(gt=0, le=1024)] = 6
    """Transformer blocks."""
    n_head: HeadCount = 8
    """Attention heads; must divide n_embd unless head_dim is set."""
    n_kv_head: HeadCount | None = None
    """Key and value heads, for grouped-query attention; must divide n_head. By default n_head."""
    n_embd: Annotated[int, Field(gt=0, le=65_536)] = 256
    """The width of the residual stream."""
    n_hidden: Dimension | None = None
    """The hidden width of the MLP. By default 4 x n_embd for gelu, and about 8/3 x n_embd for swiglu."""
    block_size: Dimension = 128
    """The context length, in tokens."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on attention weights and on both residual branches."""
    embedding_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the input of the first block."""
    bias: bool = True
    """Biases in linear layers and LayerNorms (gpt2 only; for modern, see qkv_bias)."""
    tie_weights: bool = True
    """Whether the head shares the token embedding's tensor."""
    norm_eps: Annotated[float, Field(gt=0, le=1)] = 1e-5
    """Added to the variance in every norm."""
    norm: Norm | None = None
    """The normalization layer: layernorm or rmsnorm. By default that of arch."""
    position_encoding: PositionEncoding | None = None
    """learned (an embedding) or rope (rotary position embedding). By default that of arch."""
    mlp: MlpKind | None = None
    """The MLP's activation: gelu or swiglu. By default that of arch."""
    head_dim: HeadDim | None = None
    """The size of an attention head. By default n_embd / n_head."""
    qk_norm: bool | None = None
    """Normalize each head's queries and keys. By default that of arch."""
    qkv_bias: bool | None = None
    """Biases in the query, key and value projections. By default as in the other linear layers."""
    rope_theta: RopeTheta | None = None
    """The base of the RoPE frequencies. By default 10,000."""
    rope_scaling: RopeScaling | None = None
    """Which RoPE frequencies to divide by rope_factor: none (the default), linear (all) or llama3 (low)."""
    rope_factor: RopeFactor = 8.0
    """The divisor of rope_scaling."""
    rope_original_context: Dimension = 8192
    """For llama3 scaling: the context length before it was extended."""
    rope_low_freq_factor: RopeFactor = 1.0
    """For llama3 scaling: frequencies with fewer periods in rope_original_context are scaled fully."""
    rope_high_freq_factor: RopeFactor = 4.0
    """For llama3 scaling: frequencies with more periods in rope_original_context are not scaled."""

    def resolve_fields(self) -> dict[str, Any]:
        """Every field, with the unset ones taken from the `arch` preset or derived from the sizes."""
        values = ARCH_PRESETS[self.arch] | _DEFAULT_ROPE | self.model_dump(exclude_none=True)
        values["bias"] = self.bias and self.arch == "gpt2"
        # SwiGLU has three matrices to GELU's two, so 8/3 costs the same as 4. Q8_0 needs multiples of 32.
        n_hidden = 4 * self.n_embd if values["mlp"] == "gelu" else 32 * -(-self.n_embd // 12)
        derived = {"n_kv_head": self.n_head, "head_dim": self.n_embd // self.n_head, "n_hidden": n_hidden}
        return derived | {"qkv_bias": values["bias"]} | values

    @model_validator(mode="after")
    def _validate_combination(self, info: ValidationInfo) -> Self:
        if self.rope_low_freq_factor >= self.rope_high_freq_factor:
            raise ValueError("rope_low_freq_factor must be below rope_high_freq_factor")
        if info.context == "unfinished" and not {"n_embd", "n_head"} <= self.model_fields_set:
            return self  # `auto` or `train.init_from` will choose a compatible value for the unset one
        if self.head_dim is None and self.n_embd % self.n_head:
            divisors = ", ".join(str(n) for n in range(1, 33) if self.n_embd % n == 0)
            raise ValueError(
                f"n_embd ({self.n_embd}) must be divisible by n_head ({self.n_head}); "
                f"this width allows n_head of {divisors}"
            )
        values = self.resolve_fields()
        if self.n_head % values["n_kv_head"]:
            raise ValueError(f"n_head ({self.n_head}) must be divisible by n_kv_head ({self.n_kv_head})")
        if values["position_encoding"] == "rope" and values["head_dim"] % 2:
            name = "head_dim" if self.head_dim else "n_embd / n_head"
            raise ValueError(f"rotary positions need an even {name}, not {values['head_dim']}")
        return self


_RESOLVED: Any = None  # a default that `_apply_preset` always replaces


class GPTConfig(ModelConfig):
    """All that is needed to build a `GPT`: the vocabulary size, and a concrete value in every field."""

    vocab_size: VocabSize
    n_kv_head: HeadCount = _RESOLVED
    n_hidden: Dimension = _RESOLVED
    norm: Norm = _RESOLVED
    position_encoding: PositionEncoding = _RESOLVED
    mlp: MlpKind = _RESOLVED
    head_dim: HeadDim = _RESOLVED
    qk_norm: bool = _RESOLVED
    qkv_bias: bool = _RESOLVED
    rope_theta: RopeTheta = _RESOLVED
    rope_scaling: RopeScaling = _RESOLVED

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        model_values = {name: value for name, value in values.items() if name != "vocab_size"}
        return values | ModelConfig.model_validate(model_values).resolve_fields()
