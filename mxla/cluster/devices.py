"""Finds the devices, and never lets a GPU job drop to the CPU unannounced.

JAX falls back to the CPU if its CUDA packages are missing, so mxla calls `find_devices` in place of `jax.devices()`.
"""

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
    """Counts the NVIDIA GPUs in /dev without opening any, or returns 0 if CUDA_VISIBLE_DEVICES hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    return len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))


def installed(pattern: str) -> dict[str, str]:
    """Returns the version of each installed package whose normalized name matches a regular expression."""
    packages = {}
    for package in importlib.metadata.distributions():
        packages[re.sub(r"[-_.]+", "-", package.name or "").lower()] = package
    return {name: package.version for name, package in sorted(packages.items()) if re.fullmatch(pattern, name)}


def find_devices(*, local: bool = False) -> list[Any]:
    """Returns the devices of all the job's processes or, if `local`, of this one.

    Raises `InputError` if the machine has an NVIDIA GPU that JAX cannot see, unless JAX_PLATFORMS chose the platform.
    """
    claim_memory_share()  # Sets XLA's share of GPU memory, which must happen before JAX opens the devices.
    platform_is_chosen = bool(jax.config.jax_platforms)  # type: ignore[attr-defined]
    has_driver = (_DEVICE_FILES / "nvidiactl").exists() or (_DEVICE_FILES / "dxg").exists()  # dxg: WSL.
    if not platform_is_chosen and not has_driver and installed(r"jax-cuda\d+-plugin"):
        jax.config.update("jax_platforms", "cpu")  # The CUDA plugin would print a long traceback.
    try:
        devices = jax.local_devices() if local else jax.devices()
    except RuntimeError as error:
        raise InputError(
            f"JAX cannot open its devices: {error}\nRun `mxla doctor`, or set JAX_PLATFORMS=cpu."
        ) from None
    if not platform_is_chosen and devices[0].platform == "cpu" and nvidia_gpus():
        raise InputError(
            "This machine has an NVIDIA GPU that JAX cannot see. Install the CUDA wheels with "
            "`pip install 'mxla[cuda12]'` and check the driver with `nvidia-smi`, "
            "or set JAX_PLATFORMS=cpu to use the CPU."
        )
    return devices


def memory_limit(devices: Sequence[Any]) -> float:
    """Returns the bytes that XLA may use on the smallest of these devices. For a CPU that is infinite."""
    return min((device.memory_stats() or {}).get("bytes_limit") or math.inf for device in devices)
