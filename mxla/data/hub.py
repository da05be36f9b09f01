"""Downloads files from the Hugging Face Hub, through the Hub's own cache."""

from collections.abc import Sequence
from pathlib import Path

from mxla.errors import InputError


def download(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """Downloads the files of the repository `name` that match the glob `patterns`, and returns their folder.

    The folder is named after the revision. Callers try `name` as a local path first, so the error mentions both.
    """
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The library's errors and those of its HTTP client share no base class.
        raise InputError(
            f"{name} is no file or folder here, and the Hugging Face Hub did not give it: check the spelling and, "
            f"for a gated model, run `hf auth login`. {type(error).__name__}: {str(error).strip()[:300]}"
        ) from None
