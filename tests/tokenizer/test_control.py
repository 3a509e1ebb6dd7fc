import pytest
import tokenizers
from tokenizers import models, pre_tokenizers

from minigpt.errors import UserError
from minigpt.tokenizer import Tokenizer, bulk, encode_blocks, load_pretrained, train_bpe

CONTROL_TOKENS = ["<unk>", "</s>", "<pad>"]
CHARACTERS = list("<>/sunkpad")
TEXT = "a </s> <pad> <unk> </s>s"


def build_model(kind):
    tokens = [*CONTROL_TOKENS, *CHARACTERS, "</", "s>", "</s", *(f"##{each}" for each in CHARACTERS), "##s>"]
    vocab = {token: id for id, token in enumerate(tokens)}
    return {
        "unigram": lambda: models.Unigram([(token, -1.0) for token in tokens], 0),
        "wordpiece": lambda: models.WordPiece(vocab, unk_token="<unk>"),
        "bpe": lambda: models.BPE(vocab, [("<", "/"), ("s", ">"), ("</", "s>")], unk_token="<unk>"),
        "bpe-ignore-merges": lambda: models.BPE(vocab, [], unk_token="<unk>", ignore_merges=True),
        "bpe-prefix": lambda: models.BPE(
            vocab,
            [("<", "##/"), ("##s", "##>"), ("</", "##s>")],
            unk_token="<unk>",
            continuing_subword_prefix="##",
        ),
    }[kind]()


def encode_both_ways(tokenizer, text):
    ids = tokenizer.encode(text)
    assert next(encode_blocks(tokenizer, [text.encode() + bulk.DOCUMENT_SEPARATOR])).tolist() == [
        *ids,
        tokenizer.eot_id,
    ]
    return ids


@pytest.mark.parametrize("kind", ["unigram", "wordpiece", "bpe", "bpe-ignore-merges", "bpe-prefix"])
def test_control_tokens_in_the_model_vocabulary_stay_text(kind, tmp_path):
    backend = tokenizers.Tokenizer(build_model(kind))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([*CONTROL_TOKENS, "<extra>"])
    backend.add_tokens(["added"])
    expected_json, tokenizer = backend.to_str(), Tokenizer(backend)
    ids = encode_both_ways(tokenizer, TEXT)
    assert min(ids) >= len(CONTROL_TOKENS)
    assert tokenizer.decode(ids).replace("##", "").replace(" ", "") == TEXT.replace(" ", "")
    assert encode_both_ways(tokenizer, "Ж added") == [0, backend.token_to_id("added")]
    tokenizer.save(tmp_path / "tokenizer.json")
    assert (tmp_path / "tokenizer.json").read_text(encoding="utf-8") == expected_json


def test_a_byte_level_merge_does_not_produce_a_control_id():
    backend = train_bpe([b"STOP\n" * 9], 260).backend
    backend.add_special_tokens(["STOP"])
    tokenizer = Tokenizer(backend)
    ids = encode_both_ways(tokenizer, "STOP")
    assert backend.model.token_to_id("STOP") not in [None, *ids]
    assert tokenizer.decode(ids) == "STOP"


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_published_tokenizers_read_control_tokens_as_text(name):
    try:
        tokenizer = load_pretrained(name)
    except UserError as error:
        pytest.skip(str(error))
    control = {token["id"]: token["content"] for token in tokenizer.spec["added_tokens"]}
    ids = encode_both_ways(tokenizer, " ".join(control.values()))
    assert set(ids) & set(control) <= {tokenizer.unknown_id}  # T5 has no id for "<"
    text = "Ordinary text, with Ж and 𓀀."
    assert tokenizer.encode(text) == tokenizer.backend.encode(text, add_special_tokens=False).ids
