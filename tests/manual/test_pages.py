"""The manual lists every setting, preset and public name. Run this module to rewrite the pages."""

import json
import textwrap
from pathlib import Path

import mxla
from mxla.config.root import fields, presets
from mxla.formats.megatron.flags import table
from mxla.formats.megatron.verdicts import HONOURED, NO_EFFECT, UNSUPPORTED

DOCS = Path(__file__).parents[2] / "docs"


def settings_page():
    lines = ["# Settings", "", "Presets: " + ", ".join(f"`{name}`" for name in presets()) + "."]
    for name, field in fields():
        if "." not in name:
            lines += ["", f"## {name}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        elif field.description:
            default = (
                ""
                if field.is_required() or field.default is None
                else f"`{json.dumps(field.default)}`".replace('"', "")
            )
            choices = [f"`{x}`" for x in getattr(field.annotation, "__args__", ()) if isinstance(x, str)]
            meaning = field.description + (f" One of {', '.join(choices)}." if choices else "")
            lines.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def flags_page():
    lines = [
        "# Megatron's flags",
        "",
        "The verdicts of [`mxla megatron`](megatron.md) on the flags of Megatron-LM 0.12 and 0.20.",
    ]
    for title, kinds in (("Honoured", HONOURED), ("Unsupported", UNSUPPORTED), ("No effect", NO_EFFECT)):
        lines += ["", f"## {title}"]
        for kind, text in kinds.items():
            flags = (
                x.flag + f" (not {'|'.join(x.refused)})" * bool(x.refused) for x in table().values() if x.kind == kind
            )
            listed = textwrap.wrap(" ".join(flags), 120, break_long_words=False, break_on_hyphens=False)
            lines += ["", text.removesuffix(".") + ":", "", "```", *listed, "```"]
    return "\n".join(lines) + "\n"


PAGES = {"settings.md": settings_page, "megatron-flags.md": flags_page}


def test_the_generated_pages_are_current():
    for name, page in PAGES.items():
        assert (DOCS / name).read_text() == page(), name


def test_the_api_page_lists_the_public_names():
    headings = [line.strip("#` ") for line in (DOCS / "api.md").read_text().splitlines() if line.startswith("## ")]
    assert sorted(headings) == sorted(mxla.__all__)


if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page())
