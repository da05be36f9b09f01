"""`mxla serve`: runs an OpenAI-compatible HTTP server for a saved model."""

import os
from typing import Annotated, Any

from typer import Option

from mxla.cli.options import ModelName, Settings, TokenizerName, overrides


def _size(minimum: int, maximum: int, description: str) -> Any:
    """Returns an integer option whose description states its default."""
    return Option(min=minimum, max=maximum, metavar="N", help=description, show_default=False)


def serve(
    model: ModelName,
    settings: Settings = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The port. 0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="The bearer token that clients must send.  [default: $MXLA_API_KEY]")
    ] = None,
    context: Annotated[
        int | None, _size(2, 2**24, "The most tokens of a prompt and its output together.  [default: the model's]")
    ] = None,
    slots: Annotated[
        int | None, _size(1, 4096, "The most sequences that run at once.  [default: 64, or 32 on a CPU]")
    ] = None,
    chunk: Annotated[
        int | None, _size(2, 2**15, "Prompt tokens per step of chunked prefill.  [default: 512, or 128 on a CPU]")
    ] = None,
    cache_tokens: Annotated[
        int | None, _size(1, 2**30, "Tokens in the KV cache.  [default: what memory allows, or 2 GiB's worth on a CPU]")
    ] = None,
    queue: Annotated[int, _size(0, 2**20, "The most sequences that may wait to run.  [default: 256]")] = 256,
    generation_config: Annotated[
        bool, Option(help="Take the default sampling parameters from the model's generation_config.json.")
    ] = True,
    tokenizer: TokenizerName = None,
) -> None:
    """Serve a model over HTTP with continuous batching, through OpenAI's API and Megatron's."""
    from mxla.api import serving
    from mxla.monitoring.progress import showing_log

    with showing_log():
        serving.serve(
            model,
            overrides(settings, tokenizer),
            host=host,
            port=port,
            api_key=os.environ.get("MXLA_API_KEY") if api_key is None else api_key,
            context=context,
            slots=slots,
            chunk=chunk,
            cache_tokens=cache_tokens,
            queued=queue,
            generation_config=generation_config,
        )
