"""The command line: argument parsing, output and exit codes."""

__lazy_modules__ = ["minigpt.evaluate.tasks.files"]

import io
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import minigpt
from minigpt.cli import build, chat, inference, report, serve, sweep
from minigpt.console import escape_control_characters, log_info
from minigpt.errors import Interrupted, UserError
from minigpt.evaluate.tasks.files import find_row_suffix
from minigpt.train.signals import ignore_stderr_errors


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject a repeated option that takes one value: the parser would keep only the last."""
        occurrences = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, count in occurrences.items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise UserError(f"{option.opts[0]} takes one value, and is given {count} times. Keep one.")
        return super().parse_args(ctx, args)


class _EvalCommand(_Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Files of rows directly after `--task FILE` are tasks too, as when a shell expands tasks/*.jsonl."""
        expanded: list[str] = []
        for argument in args:
            if expanded[-2:-1] == ["--task"] and not argument.startswith("-") and find_row_suffix(argument):
                expanded.append("--task")
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

for command in (
    build.run,
    build.tokenize,
    build.prepare,
    build.plan,
    build.check,
    build.train,
    build.finetune,
    sweep.sweep,
    inference.sample,
    chat.chat,
    serve.serve,
):
    app.command(cls=_Command)(command)
app.command("inspect", cls=_Command)(build.inspect_data)
app.command("eval", cls=_EvalCommand)(inference.evaluate)
app.command(cls=_Command)(inference.score)
app.command(cls=_Command)(inference.export)
app.command(cls=_Command)(report.report)
app.command(cls=_Command)(build.init)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"minigpt {minigpt.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Train a GPT on your own text. Start with: minigpt run my_text/ --minutes 5"""


def main() -> None:
    # A sample can hold any character, including ones that stdout's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="minigpt")
    except UserError as error:
        print(f"error: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(2)
    except Interrupted as interruption:
        with ignore_stderr_errors():  # after SIGHUP there is no terminal
            log_info(interruption.message)
        sys.exit(128 + interruption.signal)
