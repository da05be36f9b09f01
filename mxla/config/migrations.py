"""Reads the settings that an earlier release stored."""

from collections.abc import Mapping
from typing import Any

# What mxla 0.1 did, in settings that it did not have.
_BEFORE_THEY_EXISTED = {"data.reader_version": 1, "data.overlong": "drop"}


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Completes a run's full, flat settings, so that they mean what they meant when they were written."""
    return _BEFORE_THEY_EXISTED | dict(stored)
