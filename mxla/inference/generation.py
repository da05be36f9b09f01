"""`mxla generate` and `Run.generate`: one completion of one prompt. Overrides are the user's settings."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.experimental.pallas import next_power_of_2

from mxla.config.root import Overrides
from mxla.data.tokenizers.special_tokens import IMAGE
from mxla.errors import InputError
from mxla.inference.chat.wanted import Wanted
from mxla.inference.generator import Generator
from mxla.inference.prompts import Prompts
from mxla.inference.requests import OutputDelta, Request, Sampling
from mxla.models.family import Prompt
from mxla.models.table import model_family
from mxla.retrieval.database import open_database

_MAX_NEW_TOKENS = 2**18
# For a single request, the KV cache holds a multiple of this many tokens, and the prefill chunk is within these sizes.
_CACHE_MULTIPLE = 512
_MIN_CHUNK = 16
_MAX_CHUNK = 256
_DEFAULT_TEMPERATURE = 0.8  # Used if neither the caller nor the model's generation config has one.
_log = logging.getLogger(__name__)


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
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    min_tokens: int | None = None,
    generation_config: bool = True,
    stop: str | Sequence[str] = (),
    stop_token_ids: Sequence[int] = (),
    json_schema: Mapping[str, Any] | None = None,
    chat: bool | None = None,
    reply_start: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
    images: Sequence[str] = (),
    overrides: Overrides = (),
) -> Generated:
    """Opens a saved model and continues one prompt.

    A sampling parameter that is None takes its value from the model's generation config, if that has one. With `chat`,
    the prompt is a user's turn in the chat template. That is the default if there are images and a template, or
    a `reply_start`, which the model continues. With `json_schema`, the output is JSON of that schema and nothing else.

    `images` are paths of files. `max_new_tokens` is lowered, with a warning, if the model's learned positions would run
    out. Invalid arguments, and activations that are not finite, raise `InputError`.
    """
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    requested = Sampling(
        temperature,
        top_k,
        top_p,
        min_p,
        repetition_penalty,
        presence_penalty,
        frequency_penalty,
        logit_bias,
        min_tokens,
    )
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
    if reply_start is not None and chat is False:
        raise InputError("--reply-start is for a chat: leave out --no-chat, or add it to the prompt.")
    if chat or reply_start is not None:
        family.require_chat()
    if (draft or draft_tokens) and not generator.supports_kv_cache:
        raise InputError("--draft needs a model with a KV cache, and this has none.")

    prompt_ids, end_tokens = _encode_prompt(prompts, prompt, len(images), chat, reply_start)
    grammar = Wanted(answer_schema=json_schema).grammar(prompts.grammars)
    if grammar and reply_start:
        if reply_start != reply_start.strip():
            raise InputError("With a schema, --reply-start is the start of the JSON: remove the spaces around it.")
        grammar = prompts.grammars.after(grammar, reply_start)
    extra_inputs = None
    if not generator.supports_kv_cache:
        # The family decides what the decoder starts from. T5, for example, gives the prompt to its encoder.
        whole_prompt = Prompt(prompt_ids, images, open_database)
        prompt_ids, extra_inputs = family.condition_on(whole_prompt, generator.config, prompts.tokenizer)
    max_tokens = _fit_to_positions(max_new_tokens, len(prompt_ids), generator)
    visible = family.visible_special_tokens(prompts.tokenizer)
    sampling = prompts.sampling_for(requested, max_tokens, temperature=_DEFAULT_TEMPERATURE)
    request = Request(
        prompt_ids,
        max_tokens,
        seed=seed,
        end_tokens=end_tokens + prompts.in_vocabulary(list(stop_token_ids), "stop_token_ids"),
        stops=stops,
        visible_special_tokens=visible,
        grammar=grammar,
        **sampling,
    )

    if extra_inputs is None:
        output = _decode_with_kv_cache(generator, request, draft=draft, draft_tokens=draft_tokens)
    else:
        output = generator.decode_uncached(request, extra_inputs)
    if output.error:
        raise InputError(output.error)
    return Generated(output.text, [token.id for token in output.tokens], [token.logprob for token in output.tokens])


def _encode_prompt(
    prompts: Prompts, prompt: str, num_images: int, chat: bool | None, reply_start: str | None
) -> tuple[list[int], list[int]]:
    """Returns the prompt's token ids, and the tokens that end the output.

    A prompt without an image placeholder gets one for each image, at its start.
    """
    if chat is None:  # The description is the tokenizer as JSON: see `TokenizerDescription`.
        chat = bool(num_images and prompts.tokenizer.description.get("chat_template"))
    if IMAGE not in prompt:
        prompt = f"{IMAGE}\n" * num_images + prompt
    messages = [{"role": "user", "content": prompt}]
    if reply_start is not None:
        rendered = prompts.of_chat([*messages, {"role": "assistant", "content": reply_start}], ending="unfinished")
    elif chat:
        rendered = prompts.of_chat(messages)
    else:
        return prompts.of_text(prompt), list(prompts.end_tokens)
    return rendered.ids, rendered.end_tokens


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


def _decode_with_kv_cache(generator: Generator, request: Request, **speculation: Any) -> OutputDelta:
    """Completes one request on an engine with one slot.

    The sizes are rounded up, so that a later call finds its programs in the compilation cache.
    """
    length = math.ceil((len(request.prompt) + request.max_tokens) / _CACHE_MULTIPLE) * _CACHE_MULTIPLE
    chunk = min(max(next_power_of_2(len(request.prompt)), _MIN_CHUNK), _MAX_CHUNK)
    engine = generator.engine(length, slots=1, chunk=chunk, cache_tokens=length, **speculation)
    (output,) = engine.complete([request])
    return output
