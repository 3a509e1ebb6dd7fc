"""Incremental detokenization."""

import codecs
from collections.abc import Sequence


class IncrementalDetokenizer:
    """Emits text once it is final. It buffers incomplete UTF-8 and any prefix of a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.stop_strings = stop_strings
        self.is_stopped = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._buffer = ""

    def decode_token(self, token: bytes, *, is_last: bool = False) -> str:
        """The text that `token` makes final. `is_last` also flushes the buffer."""
        text = self._buffer + self._decoder.decode(token, is_last)
        if stop_indices := [text.index(stop) for stop in self.stop_strings if stop in text]:
            self.is_stopped = True
            return text[: min(stop_indices)]
        prefix_starts = (
            i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stop_strings)
        )
        end = next(prefix_starts, len(text)) if self.stop_strings and not is_last else len(text)
        self._buffer = text[end:]
        return text[:end]
