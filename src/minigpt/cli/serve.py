"""The `serve` command."""

from typing import Annotated

from typer import Argument, Option

import minigpt
from minigpt.cli.inference import DeviceOption, PrecisionOption


def serve(
    models: Annotated[list[str], Argument(help="Run directories, model directories, or Hugging Face ids.")],
    host: Annotated[str, Option(help="Any address but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="MINIGPT_API_KEY", help="The bearer token that requests must send.")
    ] = None,
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
) -> None:
    """Serve models through an OpenAI-compatible API, with a playground."""
    minigpt.serve_models(models, host=host, port=port, api_key=api_key, precision=precision, device=device)
