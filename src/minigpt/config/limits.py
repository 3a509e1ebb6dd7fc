"""Upper limits on numeric input. A larger value would overflow, or exhaust time or memory before failing."""

from typing import Annotated

from pydantic import Field

MAX_CONFIG_BYTES = 32_000_000
MAX_CONFIG_VALUES = 250_000  # YAML nodes, with aliases expanded
MAX_CONFIG_DEPTH = 16
MAX_LIST_LENGTH = 200_000  # below MAX_CONFIG_VALUES, so that a stored config can be read back

MAX_STEPS = 10**12
MAX_TOKENS = 10**15
MAX_TOKENS_PER_STEP = 2**27
MAX_VOCAB_SIZE = 2**24
MAX_COEFFICIENT = 1e30  # stays finite in fp32 after the optimizers' multipliers

MAX_DEVICES = 64
MAX_PLANNED_GPUS = 100_000
MIN_MFU = 0.001

MAX_SAMPLES = 100_000
MAX_SAMPLE_TOKENS = 1_000_000
MAX_GENERATED_TOKENS = 100_000_000  # over all samples of one call

Seed = Annotated[int, Field(ge=0, le=2**64 - 1)]  # the range of torch.manual_seed
StepCount = Annotated[int, Field(gt=0, le=MAX_STEPS)]
TokenCount = Annotated[int, Field(gt=0, le=MAX_TOKENS)]
VocabSize = Annotated[int, Field(gt=0, le=MAX_VOCAB_SIZE)]
Dimension = Annotated[int, Field(gt=0, le=2**20)]
Coefficient = Annotated[float, Field(ge=0, le=MAX_COEFFICIENT)]
StringList = Annotated[list[str], Field(max_length=MAX_LIST_LENGTH)]
