"""A list of rows that a notebook displays as an HTML table."""

import html
from collections.abc import Iterable, Mapping
from typing import Any


class HtmlTable(list[dict[str, Any]]):
    """A list of rows, each a dict with the same keys. The keys are the column titles."""

    @classmethod
    def of(cls, pairs: Mapping[str, Any], *titles: str) -> "HtmlTable":
        """Returns a table of two columns with these titles, and a row for each key and value."""
        return cls(dict(zip(titles, pair, strict=True)) for pair in pairs.items())

    def _repr_html_(self) -> str:
        titles = self[0].keys() if self else ()
        header = _html_row("th", titles)
        body = "".join(_html_row("td", row.values()) for row in self)
        return f"<table>{header}{body}</table>"


def _html_row(tag: str, values: Iterable[Any]) -> str:
    cells = "".join(f'<{tag} style="text-align: left">{html.escape(str(value))}</{tag}>' for value in values)
    return f"<tr>{cells}</tr>"
