"""What `mxla serve` does."""

import logging

from mxla.config.root import Overrides
from mxla.errors import InputError
from mxla.inference.generator import Generator
from mxla.monitoring.progress import counting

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
) -> None:
    try:
        from mxla.inference.server.bodies import Served
        from mxla.inference.server.listening import Server, bound
    except ModuleNotFoundError as error:
        raise InputError(f"The server needs {error.name}: pip install 'mxla[serve]'.") from None
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise InputError("The API key must be printable ASCII without spaces, and not empty.")
    with bound(host, port) as listener:
        writer = Generator(model, overrides, "serve", generation_config=generation_config)
        length = context or writer.context
        if length > (writer.config.model.max_positions or length):
            raise InputError(f"--context {length} is more than the model's {writer.context:,} positions.")
        writer.warn_past_context(length)
        penalizes = writer.prompts.sampling.penalizes
        engine = writer.engine(length, slots=slots, chunk=chunk, cache_tokens=cache_tokens, penalizes=penalizes)
        limits = engine.limits
        if limits.length < length:
            fact = f"the cache holds only {limits.length:,} tokens of a context of {length:,}"
            if context:
                raise InputError(f"With --context, {fact}: lower it, or raise --cache-tokens.")
            _log.warning("%s, so longer requests are refused: --cache-tokens sets its size", fact)
        sizes = limits.length, limits.slots, limits.pages * limits.page, len(limits.shapes)
        _log.info("context %d, %d slots, %d cached tokens; compiling %d shapes", *sizes)
        with counting("compiling", len(limits.shapes)) as advance:
            for _ in engine.warm_up():
                advance(1)
        served = Served(model, writer.prompts, limits.length)
        Server(engine, served, queued=queued, api_key=api_key).serve_on(listener, host)
