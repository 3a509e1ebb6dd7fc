import json
import random
import shutil

import pytest
import tiktoken
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from minigpt import hub
from minigpt.errors import UserError
from minigpt.tokenizer import (
    END_OF_TEXT,
    PATTERNS,
    Tokenizer,
    bulk,
    encode_blocks,
    load_gpt2,
    load_gpt2_files,
    load_pretrained,
    train_bpe,
    train_char,
    train_hf,
)
from minigpt.tokenizer.bytelevel import list_split_patterns
from minigpt.tokenizer.pretrained import GPT2
from tests.small_models import SCRIPTS, TEXT, get_tokenizer

BYTE_LEVEL = ["bpe", "hf", "gpt2"]
EDGE_CASE_CHARACTERS = "   \n\n\t\rab'sSſ1٣.é“\u00a0\u2003\u3000\x85\x1c\u200dकि中🙂"


@pytest.fixture(scope="module")
def gpt2():
    try:
        return load_gpt2()
    except UserError:
        pytest.skip("GPT-2's vocabulary cannot be downloaded")


@pytest.fixture(scope="module")
def tokenizer(request):
    return request.getfixturevalue("gpt2") if request.param == "gpt2" else get_tokenizer(request.param)


def parametrize_kinds(*kinds):
    return pytest.mark.parametrize("tokenizer", kinds, indirect=True)


@parametrize_kinds(*BYTE_LEVEL)
@given(text=st.text() | st.text(EDGE_CASE_CHARACTERS))
@example(text="አማርኛ ქართული 𓀀 \0")
def test_byte_level_kinds_round_trip_all_text(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert b"".join(map(tokenizer.get_token_bytes, ids)) == text.encode()


@given(st.text(min_size=1))
def test_char_round_trips_the_text_it_covers(text):
    tokenizer = train_char(text, end_of_text=False)
    assert tokenizer.encode(text) == [sorted(set(text)).index(character) for character in text]
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_char_names_an_unknown_character():
    tokenizer = train_char("ab]^\\", end_of_text=False)
    with pytest.raises(UserError, match=r"'é' \(U\+00E9\)"):
        tokenizer.encode("abé")
    with pytest.raises(UserError, match="'é'"):
        list(encode_blocks(tokenizer, ["abé".encode()]))


@parametrize_kinds("char-documents", *BYTE_LEVEL)
def test_the_end_of_text_string_stays_text_after_saving(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer.json")
    for copy in (tokenizer, load_pretrained(str(tmp_path))):
        ids = copy.encode(SCRIPTS["control"])
        assert copy.eot_id == copy.vocab_size - 1
        assert copy.eot_id not in ids
        assert copy.decode(ids) == SCRIPTS["control"]
        assert copy.get_byte_lengths()[[*ids, copy.eot_id]].sum() == len(SCRIPTS["control"])


@pytest.mark.parametrize(
    ("tokenizer", "kind"), [(k, k) for k in ["char", *BYTE_LEVEL]], indirect=["tokenizer"]
)
def test_the_library_loads_every_kind(tokenizer, kind, tmp_path):
    tokenizer.save(tmp_path / "tokenizer.json")
    library, text = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), SCRIPTS["hindi"]
    assert library.encode(text).ids == tokenizer.encode(text)
    assert library.decode(library.encode(text).ids) == text
    loaded = Tokenizer.load(tmp_path / "tokenizer.json")
    assert (loaded.kind, loaded.fingerprint) == (kind, tokenizer.fingerprint)


@parametrize_kinds(*BYTE_LEVEL)
@pytest.mark.parametrize("fast", [True, False])
def test_bulk_encoding_gives_the_same_ids(tokenizer, fast, monkeypatch):
    monkeypatch.setattr(bulk, "_TOKENS_PER_ENCODER", 1000)  # so that the parallel form is reached too
    if not fast:
        monkeypatch.setattr(bulk, "_is_gigatoken_compatible", lambda _: False)
    rng = random.Random(0)
    texts = ["".join(rng.choices(EDGE_CASE_CHARACTERS, k=40)) for _ in range(200)] + [
        TEXT,
        *SCRIPTS.values(),
        "",
    ]
    pairs = list(zip(texts, reversed(texts), strict=True))
    blocks = encode_blocks(
        tokenizer, (one.encode() + bulk.DOCUMENT_SEPARATOR + other.encode() for one, other in pairs)
    )
    for ids, (one, other) in zip(blocks, pairs, strict=True):
        assert ids.tolist() == [*tokenizer.encode(one), tokenizer.eot_id, *tokenizer.encode(other)]


@pytest.mark.parametrize(
    ("train", "unit"), [(train_bpe, "a"), (train_hf, " "), (train_bpe, "从前有一座山里老和尚")]
)
def test_a_million_characters_without_a_break(train, unit):
    """Any step that is quadratic in the length of a piece would take hours here."""
    text = unit * (1_000_000 // len(unit.encode()))
    tokenizer = train([text.encode()], 300)
    ids = tokenizer.encode(text)
    assert len(ids) < len(text) / 2
    assert tokenizer.decode(ids) == text
    assert next(encode_blocks(tokenizer, [text.encode()])).tolist() == ids


def test_gpt2_has_tiktokens_ids(gpt2):
    ranks = {gpt2.get_token_bytes(id): id for id in range(50256)}
    reference = tiktoken.Encoding("gpt2", pat_str=PATTERNS["gpt2"], mergeable_ranks=ranks, special_tokens={})
    assert (gpt2.vocab_size, gpt2.eot_id) == (50257, 50256)
    assert gpt2.encode("Hello world") == [15496, 995]
    assert gpt2.encode(TEXT + EDGE_CASE_CHARACTERS) == reference.encode_ordinary(TEXT + EDGE_CASE_CHARACTERS)
    assert min(len(gpt2.encode(word)) for word in (" Rajah", " Brahman", " jackal")) > 1


def test_gpt2_loads_from_a_directory_in_either_form(gpt2, tmp_path):
    gpt2.backend.model.save(str(tmp_path))  # vocab.json and merges.txt
    (tmp_path / "copy").mkdir()
    shutil.copy(hub.fetch_file(GPT2, "tokenizer.json"), tmp_path / "copy")
    assert load_gpt2(str(tmp_path)).fingerprint == gpt2.fingerprint
    assert load_gpt2(str(tmp_path / "copy")).fingerprint == gpt2.fingerprint


def test_another_vocabulary_is_rejected_as_gpt2(tmp_path):
    get_tokenizer("hf").save(tmp_path / "tokenizer.json")
    with pytest.raises(UserError, match="not GPT-2's vocabulary"):
        load_gpt2(str(tmp_path))


def test_a_foreign_file_keeps_its_own_end_token_and_adds_no_other(tmp_path):
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator([TEXT], 400, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(3)
    backend.save(str(tmp_path / "other.json"))
    tokenizer, text = load_pretrained(str(tmp_path / "other.json")), f"The value {END_OF_TEXT} of <s> it"
    ids = tokenizer.encode(text)
    assert (tokenizer.kind, tokenizer.eot_id, tokenizer.decode(ids)) == ("file", 2, text)
    assert min(ids) > 2
    assert next(encode_blocks(tokenizer, [text.encode() + bulk.DOCUMENT_SEPARATOR])).tolist() == [*ids, 2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no.json", "no file"),
        ("bad.json", "damaged"),
        ("", "has no tokenizer.json"),
        ("no/no", "no directory"),
    ],
)
def test_a_bad_path_is_explained(tmp_path, name, message):
    (tmp_path / "bad.json").write_text("{}")
    with pytest.raises(UserError, match=message):
        load_pretrained(str(tmp_path / name))


def test_vocabulary_files_are_loaded_with_their_added_tokens(tmp_path):
    model = train_hf([TEXT.encode()], 300).backend.model
    model.save(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text(json.dumps({END_OF_TEXT: 300, "<extra>": 299}))
    tokenizer = load_gpt2_files(str(tmp_path))
    assert (tokenizer.encode("<extra>"), tokenizer.eot_id, tokenizer.pattern) == ([299], 300, "gpt2")


def test_split_patterns_are_listed_only_for_byte_level_pre_tokenizers():
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    digits = {"type": "Digits", "individual_digits": True}
    assert list_split_patterns({"pretokenizers": [digits, byte_level]}) == (r"\p{N}", PATTERNS["gpt2"])
    for unsupported in (None, digits, byte_level | {"add_prefix_space": True}):
        assert list_split_patterns(unsupported) == ()
