"""Finds the devices, and never lets a GPU job drop to the CPU unannounced."""

import importlib.metadata
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from mxla.cluster.gpus import claim_memory_share
from mxla.errors import InputError

_DEVICE_FILES = Path("/dev")


def nvidia_gpus() -> int:
    """The GPUs that the driver offers to this process."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    return len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))


def installed(pattern: str) -> dict[str, str]:
    """The versions of the installed packages whose names match."""
    names = {
        re.sub(r"[-_.]+", "-", package.name or "").lower(): package for package in importlib.metadata.distributions()
    }
    return {name: package.version for name, package in sorted(names.items()) if re.fullmatch(pattern, name)}


def find_devices(*, local: bool = False) -> list[Any]:
    """Those of the whole job, or of this process."""
    claim_memory_share()
    chosen = bool(jax.config.jax_platforms)  # type: ignore[attr-defined]
    has_driver = (_DEVICE_FILES / "nvidiactl").exists() or (_DEVICE_FILES / "dxg").exists()  # dxg: WSL.
    if not chosen and not has_driver and installed(r"jax-cuda\d+-plugin"):
        jax.config.update("jax_platforms", "cpu")  # The CUDA plugin would print a long traceback.
    try:
        devices = jax.local_devices() if local else jax.devices()
    except RuntimeError as error:
        raise InputError(
            f"JAX cannot open its devices: {error}\nRun `mxla doctor`, or set JAX_PLATFORMS=cpu."
        ) from None
    if not chosen and devices[0].platform == "cpu" and nvidia_gpus():
        raise InputError(
            "This machine has an NVIDIA GPU that JAX cannot see. Install the CUDA wheels with "
            "`pip install 'mxla[cuda12]'` and check the driver with `nvidia-smi`, "
            "or set JAX_PLATFORMS=cpu to use the CPU."
        )
    return devices


def memory_limit(devices: Sequence[Any]) -> float:
    """What XLA may use of each device. A CPU states no limit."""
    return min((device.memory_stats() or {}).get("bytes_limit") or math.inf for device in devices)
