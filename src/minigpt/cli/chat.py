"""The `chat` command."""

__lazy_modules__ = ["minigpt.model.store", "minigpt.sample", "minigpt.sample.params"]

from collections.abc import Iterator
from typing import Annotated

from typer import Option

from minigpt.cli.inference import DeviceOption, ModelArgument, PrecisionOption, read_prompts
from minigpt.cli.output import JsonOption, print_result
from minigpt.console import escape_control_characters, log_info
from minigpt.errors import UserError
from minigpt.model.store import read_tokenizer
from minigpt.sample import load
from minigpt.sample.params import validate_sampling_params


def chat(
    model: ModelArgument,
    message: Annotated[
        str | None, Option("--message", "-m", help="Reply to this and exit.", show_default="interactive")
    ] = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, Option(help="Tokens in a reply at most.", show_default="512")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.", show_default="0.8")] = None,
    top_k: Annotated[int | None, Option(help="Sample from the K most probable tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Nucleus sampling: keep a probability mass of P.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens less likely than P times the best.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages recent tokens.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this string; repeatable.")] = None,
    seed: Annotated[int | None, Option(help="Makes the replies repeatable.")] = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Converse with a model that has a chat template."""
    if as_json and message is None:
        raise UserError("--json prints one reply. Add --message TEXT, or omit --json.")
    arguments = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
        "seed": seed,
    }
    options = {name: value for name, value in arguments.items() if value is not None}
    history = [] if system is None else [{"role": "system", "content": system}]
    first_turn = [*history, {"role": "user", "content": message or ""}]
    # Validate the options and the template before `load`, which may download the weights.
    validate_sampling_params(**options)
    read_tokenizer(model).encode_chat(first_turn, add_generation_prompt=True)
    session = load(model, precision=precision, device=device).create_chat_session()

    if message is not None:
        chunks = session.stream_reply(first_turn, **options)
        if as_json:
            text = "".join(chunks)
            return print_result({"text": text, "finish": session.reply.finish}, text, as_json)
        return _print_chunks(chunks)
    for line in filter(str.strip, read_prompts()):
        messages = [*history, {"role": "user", "content": line}]
        try:
            _print_chunks(session.stream_reply(messages, **options))
            history = [*messages, {"role": "assistant", "content": session.reply.text}]
        except UserError as error:
            log_info(str(error))
        except KeyboardInterrupt:  # the interrupted turn is left out of the history
            print()


def _print_chunks(chunks: Iterator[str]) -> None:
    for chunk in chunks:
        print(escape_control_characters(chunk), end="", flush=True)
    print(flush=True)
