"""What a LoRA checkpoint records of its *base*: the saved model that holds its frozen weights.

`formats/lora_base.py` writes this record, and finds and verifies the base by it. The keys are part of the format.
"""

from typing import NamedTuple, TypedDict


class BaseArray(NamedTuple):
    """An array that the checkpoint takes from its base. In JSON it is a list."""

    shape: list[int]
    dtype: str  # The type in which the run held it, to which it is rounded.
    # The CRC-32 of the rounded array. None if the base is an mxla checkpoint, which verifies its own arrays.
    checksum: int | None


class BaseRecord(TypedDict):
    """The `base` of a checkpoint's record."""

    name: str  # An absolute path, an object store's address, or a Hub name.
    revision: str | None  # The commit, if the name is the Hub's.
    step: int | None  # The step, if the base is an mxla checkpoint.
    fingerprint: int  # The base's `SavedModel.fingerprint`.
    arrays: dict[str, dict[str, BaseArray]]  # By item, which is `weights` or `unused`, and then by name.
