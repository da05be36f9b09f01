"""`mxla generate`."""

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
    max_new_tokens: Annotated[int, Option(min=0, metavar="N")] = 100,
    temperature: Annotated[
        float | None, Option(min=0, metavar="T", help="0 takes the likeliest token.  [default: the model's, or 0.8]")
    ] = None,
    top_k: Annotated[int | None, Option(min=0, metavar="K", help="Draw from the K likeliest. 0 keeps all.")] = None,
    top_p: Annotated[
        float | None, Option(min=0, max=1, metavar="P", help="Draw from the likeliest that add up to P.")
    ] = None,
    min_p: Annotated[
        float | None, Option(min=0, max=1, metavar="P", help="Draw from those at least P times as likely as the best.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="X", help="Above 1, tokens that the text has already are less likely.")
    ] = None,
    generation_config: Annotated[bool, Option(help="Take these five from the model, unless they are given.")] = True,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. Can be repeated.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N")] = 0,
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="For each <image> in the prompt, or before it. Repeatable.")
    ] = None,
    chat: Annotated[
        bool | None,
        Option(help="Send the prompt as a user's turn, through the chat template.  [default: with --image]"),
    ] = None,
    logprobs: Annotated[bool, Option("--logprobs", help="Add each token's log probability to the JSON.")] = False,
    tokenizer: TokenizerName = None,
    as_json: AsJson = False,
) -> None:
    """Print the text that a model writes after a prompt."""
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
    fields = {name: value for name, value in result._asdict().items() if logprobs or name != "logprobs"}
    print(json.dumps(fields) if as_json else printable(result.text) if sys.stdout.isatty() else result.text)
