"""Brings the settings that are read from an earlier release's checkpoint up to date, in memory."""

from collections.abc import Mapping
from typing import Any

# Settings that mxla 0.1 did not have, with the values that give its behaviour.
_BEFORE_THEY_EXISTED = {"data.reader_version": 1, "data.overlong": "drop", "data.validation_seed": None}


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the settings that a stored run lacks, so that it behaves as it did. Names are dotted."""
    return _BEFORE_THEY_EXISTED | dict(stored)
