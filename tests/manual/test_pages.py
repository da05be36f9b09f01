"""The manual lists every setting, preset and public name. Run this module to rewrite the pages."""

import json
import re
import textwrap
import typing
from pathlib import Path

import mxla
from mxla.config.root import fields, presets, resume_rule
from mxla.formats.megatron.flags import RELEASES, table
from mxla.formats.megatron.verdicts import HONOURED, NO_EFFECT, UNSUPPORTED

DOCS = Path(__file__).parents[2] / "docs"

RESUME_LEGEND = """\
The Resume column says what happens to a setting when a run [resumes](training.md#checkpoints-and-resuming).

| Resume | Meaning |
|---|---|
| free | It may change. The change is logged, and takes effect. |
| fixed | A change is refused. |
| inherited | If you leave it out, it keeps the checkpoint's value. Unless it is also fixed, you may give another. |
| same data | It may change if the training tokens and their shuffle stay the same, as when files have moved. |

A change of the run's length is refused if it would move the current learning rate or weight decay."""


def setting_row(name, field):
    default = ""
    if not field.is_required() and field.default is not None:
        default = f"`{json.dumps(field.default)}`".replace('"', "")
    meaning = field.description
    choices = [f"`{choice}`" for choice in typing.get_args(field.annotation) if isinstance(choice, str)]
    if choices:
        meaning += f" One of {', '.join(choices)}."
    return f"| `{name}` | {default} | {resume_rule(name).value} | {meaning} |"


def settings_page():
    lines = ["# Settings", "", "Presets: " + ", ".join(f"`{name}`" for name in presets()) + ".", "", RESUME_LEGEND]
    for name, field in fields():
        if "." not in name:
            lines += ["", f"## {name}", "", "| Setting | Default | Resume | Meaning |", "|---|---|---|---|"]
        elif field.description:
            lines.append(setting_row(name, field))
    return "\n".join(lines) + "\n"


def flag_entry(verdict):
    if verdict.refused:
        return f"{verdict.flag} (not {'|'.join(verdict.refused)})"
    return verdict.flag


def flags_page():
    lines = [
        "# Megatron's flags",
        "",
        f"The verdicts of [`mxla megatron`](megatron.md) on the flags of Megatron-LM {RELEASES}.",
    ]
    for title, kinds in (("Honoured", HONOURED), ("Unsupported", UNSUPPORTED), ("No effect", NO_EFFECT)):
        lines += ["", f"## {title}"]
        for kind, text in kinds.items():
            flags = [flag_entry(verdict) for verdict in table().values() if verdict.kind == kind]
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


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (DOCS.parent / "README.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")}


def test_the_glossary_names_only_settings_and_flags_that_exist():
    text = (DOCS / "glossary.md").read_text()
    settings = {name for name, _ in fields()}
    sections = "|".join(name for name in settings if "." not in name)
    assert set(re.findall(rf"`((?:{sections})\.[\w.]+)", text)) <= settings
    own_options = {"--from", "--model", "--out"}
    assert set(re.findall(r"`(--[\w-]+)", text)) - own_options <= {flag.flag for flag in table().values()}


if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page())
