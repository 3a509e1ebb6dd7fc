"""Printing a command's result to stdout, as text or JSON."""

import json
from typing import Annotated, Any

import typer

from minigpt.console import escape_control_characters, is_rank_zero_process

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def print_result(data: dict[str, Any], text: str, as_json: bool) -> None:
    if is_rank_zero_process():
        print(json.dumps(data, default=str) if as_json else escape_control_characters(text))
