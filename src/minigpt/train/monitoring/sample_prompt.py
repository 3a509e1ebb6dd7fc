"""The validation passage that prompts a run's samples and that its report scores."""

import re
from itertools import pairwise
from typing import NamedTuple

from minigpt.data import Dataset

_PASSAGE_TOKENS = 2000
_PROMPT_CHARACTERS = 24


class ValidationPassage(NamedTuple):
    opening: str
    """The first line after a paragraph or line break; without a break, all the text."""
    text: str
    """From `opening` on, the longest text that lies within one document."""


def select_validation_passage(dataset: Dataset) -> ValidationPassage:
    """A passage from the middle of the validation split."""
    val, tokenizer = dataset.split("val"), dataset.tokenizer
    ids = val.read(len(val) // 2, len(val) // 2 + _PASSAGE_TOKENS).tolist()

    def decode_prefix(token_count: int) -> str:
        text = tokenizer.decode([id for id in ids[:token_count] if id != tokenizer.eot_id])
        return text.strip("\ufffd")  # a slice of tokens may split a character

    text = decode_prefix(len(ids))
    line = re.search(r"(?<=\n\n)\w.*", text) or re.search(r"(?<=\n)\w.*", text)
    start = line.start() if line else 0
    document_ends = (len(decode_prefix(index)) for index, id in enumerate(ids) if id == tokenizer.eot_id)
    boundaries = [start, *(end for end in document_ends if end > start), len(text)]
    longest = max((text[begin:end] for begin, end in pairwise(boundaries)), key=len)
    return ValidationPassage(line[0] if line else text, longest.strip())


def get_sample_prompt(dataset: Dataset, block_size: int) -> str:
    """The first words of the validation passage, in at most half of `block_size` tokens."""
    prompt = select_validation_passage(dataset).opening[:_PROMPT_CHARACTERS]
    while len(dataset.tokenizer.encode(prompt)) > block_size // 2:
        prompt = prompt[:-1]
    return prompt.rpartition(" ")[0] or prompt
