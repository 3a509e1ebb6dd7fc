from hypothesis import given, settings
from hypothesis import strategies as st

from minigpt.sample.detokenizer import IncrementalDetokenizer

ALPHABET = "ab\n山🙂"


def decode_tokens(tokens, stops):
    detokenizer, pieces = IncrementalDetokenizer(stops), []
    for i, token in enumerate(tokens):
        pieces.append(detokenizer.decode_token(token, is_last=i == len(tokens) - 1))
        if detokenizer.is_stopped:
            break
    return pieces


@given(st.lists(st.binary(max_size=3), min_size=1))
def test_pieces_join_to_the_text_decoded_at_once(tokens):
    assert "".join(decode_tokens(tokens, [])) == b"".join(tokens).decode(errors="replace")


def test_a_character_is_emitted_only_when_complete():
    assert decode_tokens([bytes([byte]) for byte in "a🙂".encode()], []) == ["a", "", "", "", "🙂"]


@settings(max_examples=300)
@given(st.text(ALPHABET, min_size=1), st.text(ALPHABET, min_size=1, max_size=3), st.integers(1, 5))
def test_the_text_ends_before_a_stop_string_wherever_tokens_split_it(text, stop, size):
    data = text.encode()
    tokens = [data[i : i + size] for i in range(0, len(data), size)]
    assert "".join(decode_tokens(tokens, [stop])) == text.split(stop)[0]


def test_the_earliest_of_several_stops_counts():
    assert decode_tokens([b"one, two. three"], [".", ","]) == ["one"]
