"""The commands `mxla generate` and `mxla serve`. They follow the conventions of `saved_models.py`.

`inference/building.py` chooses the sizes of `serve` that default to None, and their help repeats its choices.
"""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mxla.cli.options import AsJson, ModelName, Settings, TokenizerName, overrides
from mxla.errors import InputError

_Draft = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="Speculate with this smaller model, or with `mtp`, the model's own multi-token layer."
    ),
]
_DraftTokens = Annotated[
    int | None, Option(min=1, metavar="N", help="The most tokens that a draft model guesses ahead.  [default: 4]")
]


def generate(
    model: ModelName,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")],
    settings: Settings = None,
    max_new_tokens: Annotated[int, Option(min=0, metavar="N", help="The most tokens to generate.")] = 100,
    temperature: Annotated[
        float | None,
        Option(min=0, metavar="T", help="Sampling temperature. 0 is greedy.  [default: the model's, or 0.8]"),
    ] = None,
    top_k: Annotated[
        int | None, Option(min=0, metavar="K", help="Sample from the K likeliest tokens. 0 keeps all.")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(min=0, max=1, metavar="P", help="Sample from the likeliest tokens whose probabilities sum to P."),
    ] = None,
    min_p: Annotated[
        float | None,
        Option(min=0, max=1, metavar="P", help="Sample from tokens at least P times as likely as the likeliest."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="X", help="Above 1, tokens that are already in the text become less likely.")
    ] = None,
    presence_penalty: Annotated[
        float | None, Option(metavar="X", help="Subtracted from the logit of each token that has been generated.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(metavar="X", help="Subtracted from a token's logit for each time that it was generated.")
    ] = None,
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=X", help="Add X, from -100 to 100, to a token's logit. Repeatable.")
    ] = None,
    min_tokens: Annotated[int | None, Option(min=0, metavar="N", help="Tokens to generate before any end.")] = None,
    generation_config: Annotated[
        bool, Option(help="Take the default sampling parameters from the model's generation_config.json.")
    ] = True,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A stop string: the output ends before it. Repeatable.")
    ] = None,
    stop_token_id: Annotated[
        list[int] | None, Option(metavar="ID", help="A further token that ends the output. Repeatable.")
    ] = None,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Generate JSON of the schema in this file.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="The random seed for sampling.")] = 0,
    image: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="An image for an <image> in the prompt, or to put before it. Repeatable."),
    ] = None,
    chat: Annotated[
        bool | None,
        Option(help="Format the prompt as a user's message, with the chat template.  [default: only with --image]"),
    ] = None,
    reply_start: Annotated[
        str | None, Option(metavar="TEXT", help="The start of a chat's reply, which the model continues.")
    ] = None,
    draft: _Draft = None,
    draft_tokens: _DraftTokens = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Add each token's log probability to the output of --json.")
    ] = False,
    tokenizer: TokenizerName = None,
    as_json: AsJson = False,
) -> None:
    """Generate text from a prompt, and print it."""
    from mxla.data.sampling.show import printable
    from mxla.inference import generation
    from mxla.monitoring.progress import showing_log

    if logprobs and not as_json:
        raise InputError("--logprobs needs --json.")
    with showing_log():
        result = generation.generate(
            model,
            prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=dict(map(_bias, logit_bias or ())),
            min_tokens=min_tokens,
            generation_config=generation_config,
            stop=stop or (),
            stop_token_ids=stop_token_id or (),
            json_schema=_read_schema(json_schema) if json_schema else None,
            chat=chat,
            reply_start=reply_start,
            draft=draft,
            draft_tokens=draft_tokens,
            images=image or (),
            overrides=overrides(settings, tokenizer),
        )
    if as_json:
        fields = result._asdict()
        if not logprobs:
            del fields["logprobs"]
        print(json.dumps(fields))
    elif sys.stdout.isatty():
        print(printable(result.text))  # A model's control characters must not reach the terminal.
    else:
        print(result.text)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InputError(f"--logit-bias {text} must be a token id and a number, such as 50256=-100.") from None


def _read_schema(file: Path) -> dict[str, Any]:
    try:
        schema = json.loads(file.expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the schema {file}: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f'{file} must hold a JSON object, such as {{"type": "object"}}.')
    return schema


def _size(minimum: int, maximum: int, description: str) -> Any:
    """Returns an integer option with these bounds. Typer shows no default for it, so `description` must state one."""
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
    prefix_cache: Annotated[bool, Option(help="Let requests share the KV cache of a common beginning.")] = True,
    draft: _Draft = None,
    draft_tokens: _DraftTokens = None,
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
            prefix_cache=prefix_cache,
            draft=draft,
            draft_tokens=draft_tokens,
            generation_config=generation_config,
        )
