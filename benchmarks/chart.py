"""The results as a picture: a bar for each ratio, and a mark at its target."""

import html
import math
from collections.abc import Iterator, Mapping
from typing import Any

_LEFT = 430  # Pixels for the labels, left of the bars.
_OCTAVE = 70  # Pixels for a factor of two.
_OCTAVES = 3  # Factors of two on each side of the peer.
_ROW = 34  # Pixels for a row.
_COLOURS = {True: "#1a9e6f", False: "#d1495b", None: "#999"}  # By whether the target is met, if there is one.


def _x(ratio: float, at_most: bool) -> float:
    """Returns a ratio's horizontal position on a logarithmic scale, with better to the right."""
    octaves = math.log2(max(ratio, 1e-9)) * (-1 if at_most else 1)
    return round(_LEFT + _OCTAVE * (_OCTAVES + max(min(octaves, _OCTAVES), -_OCTAVES)), 1)


def _bar(row: Mapping[str, Any], note: str) -> Iterator[str]:
    """Yields the SVG elements of one result, which is a `Row.as_json()`."""
    ratio = row["ratio"]
    target = row["target"]
    at_most = row["at_most"]
    met = None if target is None else ratio <= target if at_most else ratio >= target
    low, high = sorted([_x(1, at_most), _x(ratio, at_most)])
    bound = "at most " if at_most else ""
    goal = f", target {bound}{target:g}x" if target else ""
    yield f'<text x="8" y="12">{html.escape(row["name"])}</text>'
    yield f'<text x="8" y="25" font-size="10" fill="#777">{html.escape(f"{note}, against {row['peer_name']}")}</text>'
    yield f'<rect x="{low}" y="5" width="{max(high - low, 1):.1f}" height="16" fill="{_COLOURS[met]}"/>'
    if target:
        yield f'<path d="M{_x(target, at_most)} 1v24" stroke="black" stroke-width="2"/>'
    yield f'<text x="{_x(math.inf, at_most=False) + 8}" y="17">{ratio:.2f}x{goal}</text>'


def draw(results: Mapping[str, Any]) -> str:
    """Returns an SVG with a bar for each row of each case, and a line of text for each case that failed."""
    groups = []
    for name, case in results["cases"].items():
        groups += ["".join(_bar(row, f"{name} on {case['device']}")) for row in case.get("rows", ())]
        if case["error"]:
            message = html.escape(f"{name}: {case['error']}")
            groups.append(f'<text x="8" y="17">{message}</text>')
    height = _ROW * (len(groups) + 1)
    middle = _x(1, at_most=False)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_x(math.inf, at_most=False) + 190} {height}" '
        'font-family="system-ui, sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{middle}" y="18" text-anchor="middle" font-weight="bold">worse ← the peer → better</text>',
        f'<path d="M{middle} 26V{height}" stroke="#ccc"/>',
        *(f'<g transform="translate(0 {_ROW * n})">{group}</g>' for n, group in enumerate(groups, 1)),
        "</svg>\n",
    ]
    return "\n".join(parts)
