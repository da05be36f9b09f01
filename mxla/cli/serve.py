"""`mxla serve`."""

import os
from typing import Annotated, Any

from typer import Option

from mxla.cli.options import ModelName, Settings, TokenizerName, overrides


def _size(least: int, most: int, meaning: str) -> Any:
    return Option(min=least, max=most, metavar="N", help=meaning, show_default=False)


def serve(
    model: ModelName,
    settings: Settings = None,
    host: Annotated[str, Option(metavar="ADDRESS")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(metavar="KEY", help="Asked of clients. Default: $MXLA_API_KEY.")] = None,
    context: Annotated[int | None, _size(2, 2**24, "Tokens of a prompt and its answer. Default: the model's.")] = None,
    slots: Annotated[int | None, _size(1, 4096, "Sequences in flight. Default: 64, or 32 on a CPU.")] = None,
    chunk: Annotated[int | None, _size(2, 2**15, "Prompt tokens in a step. Default: 512, or 128 on a CPU.")] = None,
    cache_tokens: Annotated[int | None, _size(1, 2**30, "Default: what memory allows, or 2 GiB on a CPU.")] = None,
    queue: Annotated[int, _size(0, 2**20, "Sequences that may wait for a slot. Default: 256.")] = 256,
    generation_config: Annotated[bool, Option(help="Take the defaults of sampling from the model.")] = True,
    tokenizer: TokenizerName = None,
) -> None:
    """Serve a model over HTTP, with OpenAI's routes and Megatron's."""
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
