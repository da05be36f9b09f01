"""Opens a saved model for text generation, and runs `mxla generate`.

A decoder runs on the continuous-batching engine, with a paged KV cache. T5, RETRO, vision-language models and models
with a custom block have no KV cache, and go through `uncached_decode`. A model's *family* is the object that knows what
differs between these kinds. `mxla serve` opens its model here too. Overrides are the user's `section.key=value`
settings.
"""

import dataclasses
import logging
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from jax.experimental.pallas import next_power_of_2

from mxla.config.root import Overrides
from mxla.data.tokenizers.special_tokens import IMAGE
from mxla.errors import InputError
from mxla.formats.loading import parse_allowed_overrides, require_families, scanned_model_for, settings_of, tokenizer_of
from mxla.formats.opening import open_model, start_from
from mxla.inference import uncached_decode
from mxla.inference.building import build_decode_step, kernels_for, limits_for
from mxla.inference.engine import Engine, RunningRequest
from mxla.inference.prompts import Prompts
from mxla.inference.requests import NOT_FINITE, OutputDelta, Request, Sampling
from mxla.models.family import ExtraInputs, Prompt
from mxla.models.model import prediction_kernels
from mxla.models.table import model_family
from mxla.models.tokenization import resolve_with_tokenizer
from mxla.retrieval.database import open_database
from mxla.runtime.scanned_model import ScannedModel

# The settings that `mxla serve` accepts. A name that ends in a dot stands for a whole section.
_SERVE_SETTINGS = (
    "model.rotary.",
    "model.window",
    "precision.compute",
    "kernels.attention",
    "kernels.moe",
    "parallel.tensor",
    "parallel.expert",
    "parallel.dispatcher",
    "data.tokenizer",
    "data.end_token",
    "data.chat_template",
    "data.token_pattern",
    *("data.tiktoken_size", "data.tiktoken_reserved", "data.tiktoken_special"),
    "data.add_start",
)
# `mxla generate` also runs T5, RETRO and vision-language models, so it accepts their settings too.
_GENERATE_SETTINGS = (
    *_SERVE_SETTINGS,
    "kernels.encoder",
    "parallel.vision_tensor",
    "data.paths",
    "model.retro.neighbours",
    "model.vision.tiles",
    "model.vision.tile_tags",
    "model.vision.fit",
    "model.vision.image_size",
)
_MAX_NEW_TOKENS = 2**18
# For a single request, the KV cache holds a multiple of this many tokens, and the prefill chunk is within these sizes.
_CACHE_MULTIPLE = 512
_MIN_CHUNK = 16
_MAX_CHUNK = 256
_DEFAULT_TEMPERATURE = 0.8  # Used if neither the caller nor the model's generation config has one.
_log = logging.getLogger(__name__)


class Generator:
    """A saved model opened for generation. Its weights are not read until `engine` or `decode_uncached` is called.

    `command` is "generate", "serve" or "eval --tasks", and decides which settings and model families are accepted.
    With `generation_config`, the model's generation_config.json supplies the default sampling parameters.

    Attributes:
        config: The model's settings, with the overrides applied.
        prompts: Turns text and conversations into token ids.
        context: The context length in tokens.
        supports_kv_cache: Whether the model can run on the engine.
    """

    def __init__(
        self, model: str | os.PathLike[str], overrides: Overrides, command: str, *, generation_config: bool = True
    ) -> None:
        allowed = _GENERATE_SETTINGS if command == "generate" else _SERVE_SETTINGS
        self._overrides = user_settings = parse_allowed_overrides(overrides, command, *allowed)
        self._source = source = open_model(model)
        require_families(user_settings, source)  # Refuses the settings of another family, such as RETRO's for T5.
        config = settings_of(source, user_settings)

        family = model_family(source.config.model)  # Decoder, BERT, T5, RETRO or vision-language.
        family.require_generation()
        self.supports_kv_cache = family.supports_kv_cache and not config.model.has_custom_blocks
        if command != "generate" and not self.supports_kv_cache:
            reason = "has a block of your own, without a cache" if family.supports_kv_cache else f"is {family.title}"
            runner = "The server" if command == "serve" else f"mxla {command}"
            raise InputError(f"{runner} runs decoders only, and this {reason}: use mxla generate.")
        if "data.paths" in user_settings and not family.retrieves:
            raise InputError("data.paths has no effect on mxla generate, but as RETRO's database.")

        tokenizer = tokenizer_of(source, config, user_settings)
        # The saved weights fix the vocabulary's size, so it is kept even if the tokenizer has more ids.
        self.config = config = resolve_with_tokenizer(config, tokenizer, if_larger="keep")
        # `source.export_metadata` is what the model states for its users, as in Hugging Face's generation_config.json.
        end_tokens = source.export_metadata.stops
        if not end_tokens or "data.end_token" in user_settings:
            end_tokens = [*end_tokens, tokenizer.end]
        start_tokens = tokenizer.start if config.data.add_start and family.prompt_has_start_token else ()
        sampling = (
            Sampling.from_generation_config(source.export_metadata.generation) if generation_config else Sampling()
        )
        self.prompts = Prompts(tokenizer, config.model.vocabulary, start_tokens, end_tokens, sampling)
        self.context = config.model.max_positions or source.export_metadata.context

    def engine(
        self,
        length: int,
        *,
        slots: int | None = None,
        chunk: int | None = None,
        cache_tokens: int | None = None,
        penalizes: bool = False,
    ) -> Engine:
        """Loads the weights and builds an engine for sequences of up to `length` tokens.

        `slots` is the most sequences that run at once, `chunk` the prefill chunk size and `cache_tokens` the size of
        the KV cache. Each defaults to what suits the device. `penalizes` enables the repetition penalty. If the cache
        cannot hold one whole sequence, the engine's `limits.length` is less than `length`. Raises `InputError` if the
        weights and the cache do not fit a device.
        """
        model = self._build_model(scan=False)
        kernels = kernels_for(self.config, model)
        limits = limits_for(self.config, kernels.target, length, slots, chunk)
        if penalizes:  # `penalty_vocab_size` is the number of token ids that the engine tracks for each sequence.
            limits = dataclasses.replace(limits, penalty_vocab_size=self.config.model.vocabulary)
        decode_step = build_decode_step(self.config, model, kernels, limits, cache_tokens)
        weights = start_from(self._source, self.config.model, model)  # Reads the saved weights onto the devices.
        # With `ahead`, each step is launched before the previous one's results are read, so a GPU never waits.
        return Engine(decode_step, weights, self.prompts.tokenizer, ahead=kernels.target.gpu)

    def decode_uncached(self, request: Request, extra_inputs: ExtraInputs) -> OutputDelta:
        """Loads the weights and completes one request without a KV cache. The result holds the whole output.

        `extra_inputs` is a function that gives the model's inputs besides its tokens, such as encoder tokens or images.
        """
        model = self._build_model(scan=True)
        running = RunningRequest.of(request, self.prompts.tokenizer)
        kernels = prediction_kernels(self.config, model, packed=False)
        weights = start_from(self._source, self.config.model, model)
        return uncached_decode.complete(running, extra_inputs, self.config.model, model, kernels, weights)

    def warn_past_context(self, length: int) -> None:
        """Warns if `length` tokens exceed the trained context. Rotary positions still work there, only worse."""
        if length > self.context:
            _log.warning("the model is trained on up to %d tokens, and text beyond them may be poor", self.context)

    def _build_model(self, *, scan: bool) -> ScannedModel:
        """Builds the model, without weights, on only as many devices as tensor and expert parallelism need.

        More devices would repeat the same work. With `scan`, equal layers are compiled once, as a loop. The engine
        cannot use that, since the loop would copy each layer's weights and KV cache.
        """
        parallel = self.config.parallel
        num_devices = math.lcm(parallel.tensor, parallel.expert * (parallel.expert_tensor or 1))
        return scanned_model_for(self.config, self._overrides, trains=False, scan=scan, most_devices=num_devices)


class Generated(NamedTuple):
    """The result of `generate`, without the prompt."""

    text: str
    tokens: list[int]  # Includes the token that ended the text.
    logprobs: list[float]  # One for each token.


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
    """Opens a saved model and continues one prompt.

    A sampling parameter that is None takes its value from the model's generation config, if that has one. With `chat`,
    the prompt is a user's turn in the chat template. That is the default if there are images and a template.

    `images` are paths of files. `max_new_tokens` is lowered, with a warning, if the model's learned positions would run
    out. Invalid arguments, and activations that are not finite, raise `InputError`.
    """
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    requested = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    if min(max_new_tokens, seed) < 0:
        raise InputError(f"{max_new_tokens=} and {seed=} must not be negative.")
    if max_new_tokens > _MAX_NEW_TOKENS:
        raise InputError(f"{max_new_tokens=}: at most {_MAX_NEW_TOKENS:,} tokens are generated.")
    if not all(stops):
        raise InputError("A stop string is empty, and would end the text before it begins.")

    generator = Generator(model, overrides, "generate", generation_config=generation_config)
    prompts = generator.prompts
    family = model_family(generator.config.model)
    if images and not family.takes_images:
        raise InputError("--image needs a vision-language model, and this is none.")
    if chat:
        family.require_chat()

    prompt_ids, end_tokens = _encode_prompt(prompts, prompt, len(images), chat)
    extra_inputs = None
    if not generator.supports_kv_cache:
        # The family decides what the decoder starts from. T5, for example, gives the prompt to its encoder.
        whole_prompt = Prompt(prompt_ids, images, open_database)
        prompt_ids, extra_inputs = family.condition_on(whole_prompt, generator.config, prompts.tokenizer)
    max_tokens = _fit_to_positions(max_new_tokens, len(prompt_ids), generator)
    visible = family.visible_special_tokens(prompts.tokenizer)
    sampling = requested.over(prompts.sampling, temperature=_DEFAULT_TEMPERATURE)
    request = Request(
        prompt_ids,
        max_tokens,
        seed=seed,
        end_tokens=end_tokens,
        stops=stops,
        visible_special_tokens=visible,
        **sampling,
    )

    if extra_inputs is None:
        output = _decode_with_kv_cache(generator, request)
    else:
        output = generator.decode_uncached(request, extra_inputs)
    if output.finish == "error":
        raise InputError(NOT_FINITE)
    return Generated(output.text, [token.id for token in output.tokens], [token.logprob for token in output.tokens])


def _encode_prompt(prompts: Prompts, prompt: str, num_images: int, chat: bool | None) -> tuple[list[int], list[int]]:
    """Returns the prompt's token ids, and the tokens that end the output.

    A prompt without an image placeholder gets one for each image, at its start.
    """
    if chat is None:  # The description is the tokenizer as JSON: see `TokenizerDescription`.
        chat = bool(num_images and prompts.tokenizer.description.get("chat_template"))
    if IMAGE not in prompt:
        prompt = f"{IMAGE}\n" * num_images + prompt
    if chat:
        return prompts.of_chat([{"role": "user", "content": prompt}])
    return prompts.of_text(prompt), list(prompts.end_tokens)


def _fit_to_positions(max_new_tokens: int, prompt_length: int, generator: Generator) -> int:
    """Returns `max_new_tokens`, lowered if the model's learned positions would run out.

    The last new token is never fed back to the model, so it needs no position.
    """
    limit = generator.config.model.max_positions
    if limit and prompt_length > limit:
        raise InputError(
            f"The prompt has {prompt_length:,} tokens, but the model only {limit:,} positions: shorten it."
        )
    if limit and prompt_length + max_new_tokens > limit + 1:
        fitting = limit + 1 - prompt_length
        _log.warning("the model has %d positions, so at most %d tokens can follow", limit, fitting)
        return fitting
    generator.warn_past_context(prompt_length + max_new_tokens - 1)
    return max_new_tokens


def _decode_with_kv_cache(generator: Generator, request: Request) -> OutputDelta:
    """Completes one request on an engine with one slot.

    The sizes are rounded up, so that a later call finds its programs in the compilation cache.
    """
    length = math.ceil((len(request.prompt) + request.max_tokens) / _CACHE_MULTIPLE) * _CACHE_MULTIPLE
    chunk = min(max(next_power_of_2(len(request.prompt)), _MIN_CHUNK), _MAX_CHUNK)
    penalizes = request.repetition_penalty != 1
    engine = generator.engine(length, slots=1, chunk=chunk, cache_tokens=length, penalizes=penalizes)
    (output,) = engine.complete([request])
    return output
