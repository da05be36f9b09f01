"""What `mxla generate` does, and how it and `mxla serve` open a model."""

import dataclasses
import logging
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from jax.experimental.pallas import next_power_of_2

from mxla.config.families import NAMES
from mxla.config.root import Overrides
from mxla.data.tokenizers.special_tokens import IMAGE, sentinels, special_token_settings
from mxla.errors import InputError
from mxla.formats.loading import network_for, only_settings, require_families, settings_of, tokenizer_of
from mxla.formats.opening import open_model, start_from
from mxla.inference import uncached_decode
from mxla.inference.building import fitted, kernels_for, limits_for
from mxla.inference.conditioning import conditioned
from mxla.inference.defaults import Sampling
from mxla.inference.engine import Engine, RunningRequest
from mxla.inference.prompts import Prompts
from mxla.inference.requests import NOT_FINITE, OutputDelta, Request
from mxla.models.model import prediction_kernels
from mxla.runtime.scanned_model import ScannedModel

_SETTINGS = (
    *("model.rotary.", "model.window", "precision.compute", "kernels.attention", "kernels.moe"),
    *(f"parallel.{name}" for name in ("tensor", "expert", "dispatcher")),
    *(f"data.{name}" for name in ("tokenizer", "end_token", "chat_template", "token_pattern", "add_start")),
)
_OF_FAMILIES = (
    *("kernels.encoder", "parallel.vision_tensor", "data.paths", "model.retro.neighbours"),
    *(f"model.vision.{name}" for name in ("tiles", "tile_tags", "fit", "image_size")),
)
_MOST_TOKENS = 2**18
_TEMPERATURE = 0.8  # If neither the caller nor the model names one.
_log = logging.getLogger(__name__)


class Generator:
    """A saved model, whose weights are read only when an engine is made of it."""

    def __init__(
        self, model: str | os.PathLike[str], overrides: Overrides, command: str, *, generation_config: bool = True
    ) -> None:
        self._given = given = only_settings(overrides, command, *_SETTINGS, *_OF_FAMILIES * (command != "serve"))
        self._source = source = open_model(model)
        require_families(given, source)
        config, family = settings_of(source, given), source.config.model.family
        if family == "bert":
            raise InputError("BERT fills gaps, and writes no text: call it through mxla.load_model, or use mxla eval.")
        self.rereads = family != "decoder" or config.model.has_own_blocks
        if self.rereads and command == "serve":
            what = f"is {NAMES[family]}" if family != "decoder" else "has a block of your own, without a cache"
            raise InputError(f"The server runs decoders only, and this {what}: use mxla generate.")
        if "data.paths" in given and family != "retro":
            raise InputError("data.paths has no effect on mxla generate, but as RETRO's database.")
        tokenizer, ends = tokenizer_of(source, config, given), source.published.stops
        self.config = config = config.override(special_token_settings(config, tokenizer))
        ends = ends if ends and "data.end_token" not in given else [*ends, tokenizer.end]
        start = tokenizer.start * (config.data.add_start and not config.model.encoder)
        sampling = Sampling.published(source.published.generation) if generation_config else Sampling()
        self.prompts = Prompts(tokenizer, config.model.vocabulary, start, ends, sampling)
        self.context = config.model.max_positions or source.published.context

    def _network(self, *, scan: bool) -> ScannedModel:
        parallel = self.config.parallel  # More devices would only repeat the same work.
        count = math.lcm(parallel.tensor, parallel.expert * (parallel.expert_tensor or 1))
        return network_for(self.config, self._given, trains=False, scan=scan, most_devices=count)

    def reread(self, request: Request, given: uncached_decode.Given) -> OutputDelta:
        network, job = self._network(scan=True), RunningRequest.of(request, self.prompts.tokenizer)
        kernels, weights = (
            prediction_kernels(self.config, network, packed=False),
            start_from(self._source, self.config.model, network),
        )
        return uncached_decode.complete(job, given, self.config.model, network, kernels, weights)

    def warn_past_context(self, length: int) -> None:
        """Learned positions end; rotary ones only get worse."""
        if length > self.context:
            _log.warning("the model is trained on up to %d tokens, and text beyond them may be poor", self.context)

    def engine(
        self,
        length: int,
        *,
        slots: int | None = None,
        chunk: int | None = None,
        cache_tokens: int | None = None,
        penalizes: bool = False,
    ) -> Engine:
        """Its `limits.length` is less than `length` if the cache is that small."""
        network = self._network(scan=False)
        kernels = kernels_for(self.config, network)
        limits = limits_for(self.config, kernels.target, length, slots, chunk)
        if penalizes:
            limits = dataclasses.replace(limits, penalized=self.config.model.vocabulary)
        program = fitted(self.config, network, kernels, limits, cache_tokens)
        weights = start_from(self._source, self.config.model, network)
        return Engine(program, weights, self.prompts.tokenizer, ahead=kernels.target.gpu)


class Generated(NamedTuple):
    text: str
    tokens: list[int]  # The new ones, with the token that ended the text.
    logprobs: list[float]


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    max_new_tokens: int,
    seed: int,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    generation_config: bool = True,
    stop: str | Sequence[str] = (),
    chat: bool | None = None,
    images: Sequence[str] = (),
    overrides: Overrides = (),
) -> Generated:
    """By default a prompt is a user's turn if it comes with images, and the model has a chat template.

    A sampling value that is None is that of the model's generation config, if it has one.
    """
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    asked = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    if min(max_new_tokens, seed) < 0:
        raise InputError(f"{max_new_tokens=} and {seed=} must not be negative.")
    if max_new_tokens > _MOST_TOKENS:
        raise InputError(f"{max_new_tokens=}: at most {_MOST_TOKENS:,} tokens are generated.")
    if not all(stops):
        raise InputError("A stop string is empty, and would end the text before it begins.")
    writer = Generator(model, overrides, "generate", generation_config=generation_config)
    prompts, family = writer.prompts, writer.config.model.family
    if images and family != "vision":
        raise InputError("--image needs a vision-language model, and this is none.")
    if chat and family == "encoder":
        raise InputError("T5 has no conversations: leave out --chat.")
    if chat is None:
        chat = bool(images and prompts.tokenizer.description.get("chat_template"))
    prompt = prompt if IMAGE in prompt else f"{IMAGE}\n" * len(images) + prompt
    if chat:
        ids, ends = prompts.of_chat([{"role": "user", "content": prompt}])
    else:
        ids, ends = prompts.of_text(prompt), list(prompts.end_tokens)
    given = None
    if writer.rereads:
        ids, given = conditioned(ids, images, writer.config, prompts.tokenizer)
    count = _room_for(max_new_tokens, len(ids), writer)
    gaps = sentinels(prompts.tokenizer) if family == "encoder" else ()
    sampling = asked.over(prompts.sampling, temperature=_TEMPERATURE)
    request = Request(ids, count, seed=seed, end_tokens=ends, stops=stops, named=gaps, **sampling)
    if given:
        answer = writer.reread(request, given)
    else:  # In round sizes, so that the next call finds its programs compiled.
        length, chunk = -(-(len(ids) + count) // 512) * 512, min(max(next_power_of_2(len(ids)), 16), 256)
        penalizes = request.repetition_penalty != 1
        engine = writer.engine(length, slots=1, chunk=chunk, cache_tokens=length, penalizes=penalizes)
        (answer,) = engine.complete([request])
    if answer.finish == "error":
        raise InputError(NOT_FINITE)
    return Generated(answer.text, [token.id for token in answer.tokens], [token.logprob for token in answer.tokens])


def _room_for(count: int, prompt: int, writer: Generator) -> int:
    """How many of `count` new tokens can follow. The last needs no position."""
    limit = writer.config.model.max_positions
    if limit and prompt > limit:
        raise InputError(f"The prompt has {prompt:,} tokens, but the model only {limit:,} positions: shorten it.")
    if limit and prompt + count > limit + 1:
        _log.warning("the model has %d positions, so at most %d tokens can follow", limit, limit + 1 - prompt)
        return limit + 1 - prompt
    writer.warn_past_context(prompt + count - 1)
    return count
