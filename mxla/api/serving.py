"""`mxla serve`: loads a model, compiles its prefill and decode steps, and starts the HTTP server.

A `Generator` holds the model's settings and tokenizer, and builds the `Engine`, which does continuous batching over a
paged KV cache. The server offers OpenAI's API and that of Megatron-LM's text generation server.
"""

import logging
from typing import Any

from mxla.config.root import Overrides
from mxla.errors import InputError
from mxla.inference.engine import Engine
from mxla.inference.generator import Generator
from mxla.monitoring.progress import progress_bar

_log = logging.getLogger(__name__)


def serve(
    model: str,
    overrides: Overrides,
    *,
    host: str,
    port: int,
    api_key: str | None,
    context: int | None,
    slots: int | None,
    chunk: int | None,
    cache_tokens: int | None,
    queued: int,
    generation_config: bool = True,
    prefix_cache: bool = True,
    draft: str | None = None,
    draft_tokens: int | None = None,
) -> None:
    """Serves `model` over HTTP until a signal arrives.

    `model` is a run folder, a saved model or a name on the Hugging Face Hub, and `overrides` change its settings.
    `context` is the most tokens of a prompt and its output together, `slots` the most sequences that run at once,
    `chunk` the prefill chunk size and `cache_tokens` the size of the KV cache. None picks what suits the model and
    the device. At most `queued` further sequences wait for a slot. With `generation_config`, the default sampling
    parameters come from the model's generation_config.json. If there is an `api_key`, clients must send it.
    `Generator.engine` describes the other arguments.
    """
    try:
        from mxla.inference.server.bodies import ServedModel
        from mxla.inference.server.listening import Server, listen
    except ModuleNotFoundError as error:
        raise InputError(f"The server needs {error.name}: pip install 'mxla[serve]'.") from None
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise InputError("The API key must be printable ASCII without spaces, and not empty.")

    with listen(host, port) as listener:  # Bound first, so that a busy port is reported before the model loads.
        # With command="serve", it refuses the overrides that a server does not take, and a model without a KV cache.
        generator = Generator(model, overrides, command="serve", generation_config=generation_config)
        engine = _build_engine(
            generator,
            context,
            slots=slots,
            chunk=chunk,
            cache_tokens=cache_tokens,
            prefix_cache=prefix_cache,
            draft=draft,
            draft_tokens=draft_tokens,
        )
        _warm_up(engine)
        served = ServedModel(model, generator.prompts, engine.limits.length)
        Server(engine, served, queued=queued, api_key=api_key).serve_on(listener, host)


def _build_engine(generator: Generator, context: int | None, **options: Any) -> Engine:
    """Loads the weights and builds the engine. `options` are those of `Generator.engine`.

    If the KV cache cannot hold one whole context, a given `context` is an error, and the model's default is shortened.
    """
    length = context or generator.context
    max_positions = generator.config.model.max_positions
    if max_positions and length > max_positions:
        raise InputError(f"--context {length} is more than the model's {generator.context:,} positions.")
    generator.warn_past_context(length)
    engine = generator.engine(length, keeps_steps=True, **options)
    if engine.limits.length < length:
        shortfall = f"the cache holds only {engine.limits.length:,} tokens of a context of {length:,}"
        if context:
            raise InputError(f"With --context, {shortfall}: lower it, or raise --cache-tokens.")
        _log.warning("%s, so longer requests are refused: --cache-tokens sets its size", shortfall)
    return engine


def _warm_up(engine: Engine) -> None:
    """Compiles every batch shape, so that no request waits for the compiler."""
    limits = engine.limits  # `pages` counts the KV cache's pages, and `page` the tokens in one.
    shapes = sum(len(runner.shapes) for runner in engine.runners)
    _log.info(
        "context %d, %d slots, %d cached tokens, prefix cache %s; %d batch shapes",
        limits.length,
        limits.slots,
        limits.pages * limits.page,
        "on" if limits.prefix_cache else "off",
        shapes,
    )
    with progress_bar("compiling", shapes) as advance:
        for _ in engine.warm_up():
            advance(1)
