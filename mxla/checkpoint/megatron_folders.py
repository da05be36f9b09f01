"""Recognizes a folder of Megatron's checkpoints, so that mxla never writes into one."""

from pathlib import Path

from mxla.errors import InputError

TRACKER, METADATA, COMMON = "latest_checkpointed_iteration.txt", ".metadata", "common.pt"


def is_megatrons(folder: Path) -> bool:
    """A folder of checkpoints, or one of them."""
    signs = (TRACKER, "*.distcp", "mp_rank_00*", "iter_[0-9][0-9][0-9][0-9][0-9][0-9][0-9]")
    return any(any(folder.glob(sign)) for sign in signs)


def megatrons_around(path: Path) -> Path | None:
    """The folder of checkpoints that is or holds this path, down to what lies within one of them."""
    return next(filter(is_megatrons, reversed([path := path.resolve(), *path.parents[:2]])), None)


def require_outside(path: Path) -> None:
    if folder := megatrons_around(path):
        raise InputError(f"{folder} holds Megatron's checkpoints, and is never written into: give a path outside it.")
