import json
import random
from itertools import count

import pytest

from minigpt import data
from minigpt.config import DataConfig, TokenizerConfig
from minigpt.errors import UserError
from minigpt.tokenizer import END_OF_TEXT, load_gpt2


class PreparedDataset:
    """A dataset, with methods that decode its splits and logs."""

    def __init__(self, dataset):
        self.dataset, self.manifest, self.directory = dataset, dataset.manifest, dataset.directory

    def read_ids(self, split):
        stream = self.dataset.split(split)
        return stream.read(0, len(stream)).tolist()

    def read_split_text(self, split):
        tokens = [self.dataset.tokenizer.get_token_bytes(id) for id in range(self.manifest.vocab_size)]
        return b"".join(tokens[id] for id in self.read_ids(split)).decode()

    def read_documents(self, split):
        return self.read_split_text(split).split(END_OF_TEXT)

    def read_log(self, name="dropped.jsonl"):
        return [json.loads(line) for line in (self.directory / name).read_bytes().splitlines()]


@pytest.fixture
def prepare(tmp_path):
    """Prepare into a new directory, with characters as tokens. Other keywords are settings or `options`."""
    indices = count()

    def prepare_dataset(*sources, directory=None, tokenizer=None, texts=None, options=None, **settings):
        config = DataConfig(sources=list(map(str, sources)), **settings)
        directory = directory or tmp_path / "prepared" / str(next(indices))
        tokenizer_config = TokenizerConfig(**tokenizer or {"kind": "char"})
        return PreparedDataset(
            data.prepare_dataset(config, tokenizer_config, directory, texts=texts, **options or {})
        )

    return prepare_dataset


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def words():
    """A function that generates `word_count` random words. No two results share a passage."""
    rng = random.Random(0)
    vocabulary = [
        "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(5000)
    ]
    return lambda word_count: " ".join(rng.choices(vocabulary, k=word_count))


@pytest.fixture(scope="session")
def gpt2():
    try:
        return load_gpt2()
    except UserError:
        pytest.skip("GPT-2's vocabulary cannot be downloaded")
