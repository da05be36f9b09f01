"""The arguments and options that several commands share.

Each alias below is a type for a parameter of a Typer command, and carries its help text. The two functions turn the
parsed values into overrides, which are `section.key=value` strings that change single settings of a `Config`.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A run folder, a Hugging Face folder, a Megatron checkpoint or a Hub name.")
]
Settings = Annotated[
    list[str] | None, Argument(metavar="[section.key=value]...", help="Settings to override.", show_default=False)
]
ConfigAndSettings = Annotated[
    list[str] | None,
    Argument(
        metavar="[CONFIG.yaml] [section.key=value]...",
        help="A YAML file of settings, and then settings that override it.",
        show_default=False,
    ),
]
Preset = Annotated[str | None, Option(metavar="PRESET", help="A model preset, such as tiny or llama3-8b.")]
TokenizerName = Annotated[
    str | None, Option(metavar="T", help="The tokenizer, for a model that was saved without one.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def overrides(settings: list[str] | None, tokenizer: str | None) -> list[str]:
    """Returns the `section.key=value` arguments, with any `--tokenizer` before them as `data.tokenizer`."""
    if tokenizer is None:
        return settings or []
    return [f"data.tokenizer={tokenizer}", *(settings or [])]


def config_and_overrides(settings: list[str] | None) -> tuple[str | None, list[str]]:
    """Splits the positional arguments into the config file, if the first is one, and `section.key=value` overrides."""
    if settings and ("=" not in settings[0] or Path(settings[0]).is_file()):
        return settings[0], settings[1:]
    return None, settings or []
