"""Chat templates in a tokenizer's files, in its description and in an export."""

from pathlib import Path
from typing import Any

from mxla.config.run import DataConfig
from mxla.data.tokenizers import PLAIN_TEMPLATE, Tokenizer
from mxla.errors import InputError

_NAMED = "additional_chat_templates/*.jinja"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", _NAMED)


def read_templates(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The templates in a tokenizer's folder and settings, as entries of its description."""
    given = settings.get("chat_template")
    templates = {entry["name"]: entry["template"] for entry in given} if isinstance(given, list) else {"default": given}
    templates |= {path.stem: _text(path) for path in sorted(folder.glob(_NAMED))}
    if (folder / "chat_template.jinja").exists():
        templates["default"] = _text(folder / "chat_template.jinja")
    return {"chat_template": templates.pop("default", None), "other_templates": templates}


def with_chosen_template(description: dict[str, Any], config: DataConfig) -> dict[str, Any]:
    """The description, with the template that the settings name, if they name one."""
    name = config.chat_template
    if not name:
        return description
    if name != "plain" and not Path(name).expanduser().is_file():
        raise InputError(f"There is no chat template at {name}: give a Jinja file, or `plain`.")
    return description | {"chat_template": PLAIN_TEMPLATE if name == "plain" else _text(Path(name).expanduser())}


def with_templates(files: dict[str, Any], tokenizer: Tokenizer, *, add_start: bool) -> dict[str, Any]:
    """An export's files, with the tokenizer's templates where transformers looks for them."""
    template = tokenizer.description.get("chat_template")
    if others := tokenizer.description.get("other_templates"):
        named = ({"default": template} if template else {}) | others
        listed = [{"name": name, "template": text} for name, text in named.items()]
        return files | {"tokenizer_config.json": files["tokenizer_config.json"] | {"chat_template": listed}}
    return files | {"chat_template.jinja": template} if template else files


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")
