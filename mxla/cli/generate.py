"""`mxla generate`: continues one prompt with a saved model."""

import json
import sys
from typing import Annotated

from typer import Option

from mxla.cli.options import AsJson, ModelName, Settings, TokenizerName, overrides
from mxla.errors import InputError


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
    generation_config: Annotated[
        bool, Option(help="Take the defaults of the five options above from the model's generation_config.json.")
    ] = True,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A stop string: the output ends before it. Repeatable.")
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
    logprobs: Annotated[
        bool, Option("--logprobs", help="Add each token's log probability to the output of --json.")
    ] = False,
    tokenizer: TokenizerName = None,
    as_json: AsJson = False,
) -> None:
    """Generate text from a prompt, and print it."""
    from mxla.data.sampling.show import printable
    from mxla.inference import generator
    from mxla.monitoring.progress import showing_log

    if logprobs and not as_json:
        raise InputError("--logprobs needs --json.")
    with showing_log():
        result = generator.generate(
            model,
            prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            generation_config=generation_config,
            stop=stop or (),
            chat=chat,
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
