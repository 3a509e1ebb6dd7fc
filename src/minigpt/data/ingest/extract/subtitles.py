"""The spoken lines of SRT, WebVTT and SubStation Alpha subtitles."""

import html
import re
import warnings
from itertools import groupby

import pysubs2

_VTT_CUE = re.compile(r"^[\d:. \t]+-->.*(?:\n(?!.*-->).+)*", re.MULTILINE)
_VTT_WORD_TIMESTAMP = re.compile(r"<[\d:]+\.\d+>")


def extract_subtitles(markup: str) -> str:
    if not markup.strip():
        return ""
    if not markup.lstrip().startswith("WEBVTT"):
        return "\n".join(_parse_lines(markup))
    # pysubs2 would take cue identifiers, NOTE blocks and word timestamps for speech.
    cues, timestamp_count = _VTT_WORD_TIMESTAMP.subn("", "\n\n".join(_VTT_CUE.findall(markup)))
    lines = [html.unescape(line) for line in _parse_lines(f"WEBVTT\n\n{cues}")]
    # Automatic captions, which have word timestamps, repeat each line as it scrolls up.
    return "\n".join([line for line, _ in groupby(lines)] if timestamp_count else lines)


def _parse_lines(markup: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        events = pysubs2.SSAFile.from_string(markup)
    lines = (line.strip() for event in events if event.is_text for line in event.plaintext.split("\n"))
    return list(filter(None, lines))
