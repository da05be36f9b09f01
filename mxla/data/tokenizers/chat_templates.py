"""Reads chat templates from a Hugging Face tokenizer's files, applies the user's choice, and adds them to an export.

A description is the JSON object that holds a whole tokenizer: `TokenizerDescription` lists its keys. Its
`chat_template` is the default template's Jinja source, and `other_templates` has the further ones by name. `plain` is
mxla's own minimal template. The start token is BOS.
"""

import json
from pathlib import Path
from typing import Any

from mxla.config.run import DataConfig
from mxla.data.tokenizers.tokenizer import PLAIN_TEMPLATE, Tokenizer, TokenizerDescription
from mxla.errors import InputError

_NAMED = "additional_chat_templates/*.jinja"  # Where transformers saves the templates other than the default.
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", _NAMED)


def read_templates(folder: Path, hf_config: dict[str, Any]) -> TokenizerDescription:
    """Returns the templates in a tokenizer's folder and tokenizer_config.json, as entries of its description."""
    configured = hf_config.get("chat_template")
    if isinstance(configured, list):
        configured = {entry["name"]: entry["template"] for entry in configured}
    templates = dict(configured) if isinstance(configured, dict) else {"default": configured}
    templates |= {path.stem: _read_text(path) for path in sorted(folder.glob(_NAMED))}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = _read_text(folder / "chat_template.jinja")
    return {"chat_template": templates.pop("default", None), "other_templates": templates}


def with_chosen_template(description: TokenizerDescription, config: DataConfig) -> TokenizerDescription:
    """Returns a copy of the description in which `data.chat_template`, if it is set, is the only template.

    The copy also notes that messages may contain `data.added_tokens`, and whether mxla must supply the start token.
    Under `data.reader_version=1`, only the default template changes. A missing template file raises `InputError`.
    """
    chosen = config.chat_template
    description = dict(description)
    if chosen and chosen != "plain" and not Path(chosen).expanduser().is_file():
        raise InputError(f"There is no chat template at {chosen}: give a Jinja file, or `plain`.")
    if chosen:
        description["chat_template"] = PLAIN_TEMPLATE if chosen == "plain" else _read_text(Path(chosen).expanduser())
    if config.reader_version == 1:  # The run began under mxla 0.1, which had none of the rules below.
        return description
    if chosen and description.get("other_templates"):
        description["other_templates"] = {}
    if config.added_tokens:
        # A message may contain these tokens, unless the template itself prints them.
        description["content_tokens"] = list(config.added_tokens)
    # `template_start` makes mxla supply the start token: to `plain`, or to a template whose `bos_token` no file names.
    tokens_by_role = description.get("named_tokens", {})
    lacks_bos = "bos_token" in (description.get("chat_template") or "") and "bos_token" not in tokens_by_role
    if chosen:
        description.pop("template_start", None)
    wants_start = config.add_start if chosen == "plain" else lacks_bos
    if description["kind"] != "bytes" and wants_start:  # The `bytes` tokenizer has no start token.
        description["template_start"] = True
    return description


def templates_of(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the Jinja source of each of the tokenizer's templates by name. The usual one is `default`."""
    description = tokenizer.description
    templates = dict(description.get("other_templates") or {})
    if default := description.get("chat_template"):
        templates = {"default": _start_for(default, tokenizer) + default} | templates
    return templates


def _start_for(template: str, tokenizer: Tokenizer) -> str:
    """Returns the Jinja to put before a template so that it has the start token, or "" if it needs none.

    For `plain` this prints the token. For any other template it defines the variable `bos_token`.
    """
    if not (tokenizer.start and tokenizer.description.get("template_start")):
        return ""
    start = json.dumps(tokenizer.decode(tokenizer.start, special=True), ensure_ascii=False)
    if template == PLAIN_TEMPLATE:
        return f"{{{{ {start} }}}}"
    setting = f"{{% set bos_token = {start} %}}"
    return "" if setting in template else setting


def with_templates(files: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns an export's files with the tokenizer's templates added where transformers looks for them.

    `files` maps each file's name to its content.
    """
    templates = templates_of(tokenizer)
    if templates.keys() - {"default"}:
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        return files | {"tokenizer_config.json": files["tokenizer_config.json"] | {"chat_template": listed}}
    return files | {"chat_template.jinja": templates["default"]} if templates else files


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")
