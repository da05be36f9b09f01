"""Recognizes a folder of Megatron's checkpoints, so that mxla never writes into one."""

from pathlib import Path

from mxla.errors import InputError

TRACKER = "latest_checkpointed_iteration.txt"  # In a `--save` folder. It names the latest checkpoint.
METADATA = ".metadata"  # The index of a torch_dist checkpoint.
COMMON = "common.pt"  # The arguments, the iteration and all else that is not sharded.


def is_megatron_folder(folder: Path) -> bool:
    """Whether the folder is a Megatron checkpoint, or a `--save` folder that holds such checkpoints."""
    patterns = (TRACKER, "*.distcp", "mp_rank_00*", "iter_[0-9][0-9][0-9][0-9][0-9][0-9][0-9]")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def enclosing_megatron_folder(path: Path) -> Path | None:
    """Returns the outermost Megatron folder among the path, its parent and its grandparent, or None if none is."""
    path = path.resolve()
    outermost_first = reversed([path, *path.parents[:2]])
    return next((folder for folder in outermost_first if is_megatron_folder(folder)), None)


def require_outside(path: Path) -> None:
    """Refuses an output path that lies in a folder of Megatron's checkpoints."""
    if folder := enclosing_megatron_folder(path):
        raise InputError(f"{folder} holds Megatron's checkpoints, and is never written into: give a path outside it.")
