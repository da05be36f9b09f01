"""Opens a saved model for text generation.

A decoder runs on the continuous-batching engine, with a paged KV cache. T5, RETRO, vision-language models and models
with a custom block have no KV cache, and go through `uncached_decode`. A model's *family* is the object that knows what
differs between these kinds. Overrides are the user's `section.key=value` settings.
"""

import dataclasses
import functools
import logging
import math
import operator
import os
from collections.abc import Callable

import jax

from mxla.config.blocks.layers import cache_expiries, kv_cache_tokens
from mxla.config.root import Overrides
from mxla.errors import InputError
from mxla.formats.loading import parse_allowed_overrides, require_families, scanned_model_for, settings_of, tokenizer_of
from mxla.formats.opening import open_model, start_from
from mxla.inference import uncached_decode
from mxla.inference.building import fitted_to_memory, is_recurrent, kernels_for, limits_for
from mxla.inference.engine import Engine
from mxla.inference.limits import Limits
from mxla.inference.prompts import Prompts
from mxla.inference.requests import OutputDelta, Request, Sampling
from mxla.inference.runner import Runner
from mxla.inference.running import RunningRequest
from mxla.inference.speculation import draft_shapes
from mxla.inference.step import DecodeStep
from mxla.inference.step_cache import StepCache
from mxla.models.family import ExtraInputs
from mxla.models.model import prediction_kernels
from mxla.models.table import model_family
from mxla.models.tokenization import resolve_with_tokenizer
from mxla.runtime.blocks import Arrays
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
_DRAFT_SETTINGS = ("precision.compute",)  # Those that hold for a draft model too.
_MTP = "mtp"  # In place of a draft model: the model's own multi-token prediction layer.
_DRAFT_TOKENS = 4
_MAX_DRAFT_TOKENS = 8
_log = logging.getLogger(__name__)


class Generator:
    """A saved model opened for generation. Its weights are not read until `engine` or `decode_uncached` is called.

    `command` is "generate", "serve", "eval --tasks" or "--draft", and decides which settings and families are accepted.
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
            runner = {"serve": "The server", "--draft": "--draft"}.get(command, f"mxla {command}")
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
        prefix_cache: bool = True,
        draft: str | os.PathLike[str] | None = None,
        draft_tokens: int | None = None,
        keeps_steps: bool = False,
    ) -> Engine:
        """Loads the weights and builds an engine for sequences of up to `length` tokens.

        `slots` is the most sequences that run at once, `chunk` the prefill chunk size and `cache_tokens` the size of
        the KV cache. Each defaults to what suits the device. If the cache cannot hold one whole sequence, the engine's
        `limits.length` is less than `length`. With `draft`, which is a model or "mtp", it speculates up to
        `draft_tokens` ahead. With `keeps_steps`, a CPU's programs use a `StepCache`. Raises `InputError` if the
        weights and the cache do not fit a device.
        """
        model = self._build_model(scan=False)
        kernels = kernels_for(self.config, model)
        limits = limits_for(self.config, kernels.target, length, slots, chunk)
        limits = dataclasses.replace(
            limits,
            prefix_cache=limits.prefix_cache and prefix_cache,
            draft_tokens=self._draft_tokens(draft, draft_tokens, limits),
        )
        drafter = self._drafter(draft, length) if draft and draft != _MTP else None
        builders: list[Callable[[Limits], DecodeStep]] = [
            functools.partial(DecodeStep, model, kernels, mtp=draft == _MTP)
        ]
        if drafter:
            builders.append(drafter._step_builder())
        limits = fitted_to_memory(limits, [build(limits) for build in builders], cache_tokens)
        step, *draft_steps = (build(limits) for build in builders)
        runner = None
        if drafter:
            runner = Runner(draft_steps[0], drafter._weights_for(draft_steps[0].sharded_model), draft_shapes(limits))
        # With `ahead`, each step is launched before the previous one's results are read, so a GPU never waits.
        engine = Engine(step, self._weights_for(model), self.prompts.tokenizer, ahead=kernels.target.gpu, draft=runner)
        if keeps_steps and not kernels.target.gpu and jax.config.values["jax_enable_compilation_cache"]:
            for owner, runner in zip((self, drafter or self), engine.runners, strict=False):
                runner.cache = StepCache(owner.config, runner.decode_step)
        return engine

    def _draft_tokens(self, draft: object, requested: int | None, limits: Limits) -> int:
        """Returns how many tokens to propose in a step, or refuses to speculate with this model."""
        if not draft:
            if requested is not None:
                raise InputError("--draft-tokens needs --draft.")
            return 0
        self._require_rewinding()
        if draft == _MTP and not self.config.model.mtp_layers:
            raise InputError("The model has no multi-token prediction layer: give --draft a smaller model.")
        most = 1 if draft == _MTP else min(_MAX_DRAFT_TOKENS, limits.chunk - 1)
        if requested is not None and not 1 <= requested <= most:
            raise InputError(f"--draft-tokens {requested} must be from 1 to {most} with this --draft and --chunk.")
        return requested or min(_DRAFT_TOKENS, most)

    def _require_rewinding(self) -> None:
        model = self.config.model
        if is_recurrent(model) or cache_expiries(model):
            reason = "a Mamba or DeltaNet state" if is_recurrent(model) else "a cache under LongRoPE"
            raise InputError(f"Speculation takes back wrong guesses, which {reason} cannot do: leave out --draft.")

    def _drafter(self, draft: str | os.PathLike[str], length: int) -> "Generator":
        """Opens a draft model, and checks that it suits this one."""
        overrides = {name: value for name, value in self._overrides.items() if name in _DRAFT_SETTINGS}
        drafter = Generator(draft, overrides, "--draft", generation_config=False)
        drafter._require_rewinding()
        ours, theirs = self.prompts.tokenizer, drafter.prompts.tokenizer
        shared = (
            index for index in range(min(ours.size, theirs.size)) if ours.is_plain(index) and theirs.is_plain(index)
        )
        if ours.fingerprint != theirs.fingerprint and any(ours.token_bytes(n) != theirs.token_bytes(n) for n in shared):
            raise InputError(f"The draft {draft} has another tokenizer than the model: take one of the same family.")
        spans, draft_spans = (kv_cache_tokens(x.config.model, length) for x in (self, drafter))
        if len(spans) != len(draft_spans) or any(map(operator.lt, spans, draft_spans)):
            raise InputError(f"The draft {draft} shares the model's pages, but its attention windows do not fit those.")
        return drafter

    def _step_builder(self) -> Callable[[Limits], DecodeStep]:
        """Returns what builds a draft model's step, within the limits of the model that it guesses for."""
        model = self._build_model(scan=False)
        kernels = kernels_for(self.config, model)
        vocabulary = self.config.model.vocabulary
        return lambda limits: DecodeStep(model, kernels, dataclasses.replace(limits, vocabulary=vocabulary))

    def _weights_for(self, model: ScannedModel) -> Arrays:
        """Reads the saved weights onto the devices."""
        return start_from(self._source, self.config.model, model)

    def decode_uncached(self, request: Request, extra_inputs: ExtraInputs) -> OutputDelta:
        """Loads the weights and completes one request without a KV cache. The result holds the whole output.

        `extra_inputs` is a function that gives the model's inputs besides its tokens, such as encoder tokens or images.
        """
        model = self._build_model(scan=True)
        running = RunningRequest.of(request, self.prompts.tokenizer)
        kernels = prediction_kernels(self.config, model, packed=False)
        weights = self._weights_for(model)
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
