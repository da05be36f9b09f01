"""Checks the installation for `mxla doctor`: package versions, CUDA wheels, devices and the cache folder."""

import platform
from collections.abc import Iterator
from typing import NamedTuple

from mxla.cluster.caches import cache_folder
from mxla.cluster.devices import find_devices, installed
from mxla.errors import InputError


class Finding(NamedTuple):
    """The result of one check: what was checked, whether it passed, and what was seen or how to mend it."""

    subject: str
    ok: bool
    detail: str


def installation() -> Iterator[Finding]:
    """Yields one finding each for the versions, the CUDA wheels, the devices and the cache folder."""
    versions = installed("mxla|jax|jaxlib|flax|optax|orbax-checkpoint")
    packages = [f"{name} {version}" for name, version in versions.items()]
    yield Finding("versions", True, ", ".join([f"Python {platform.python_version()}", *packages]))
    yield _cuda_wheels(installed(r"nvidia-(cudnn|nccl)-cu\d+|jax-cuda\d+-plugin"), versions.get("jaxlib"))
    try:
        devices = find_devices()
        yield Finding("devices", True, f"{len(devices)} x {devices[0].device_kind}")
    except InputError as error:
        yield Finding("devices", False, str(error))
    try:
        cache_folder("").mkdir(parents=True, exist_ok=True)
        yield Finding("cache", True, str(cache_folder("")))
    except OSError as error:
        yield Finding("cache", False, f"{error}. Set MXLA_CACHE_DIR to a folder that you can write.")


def _cuda_wheels(wheels: dict[str, str], jaxlib: str | None) -> Finding:
    """Checks that the wheels are for one CUDA version, and that JAX's plugin has jaxlib's version.

    `wheels` maps the name of each installed CUDA package, such as `nvidia-cudnn-cu12`, to its version.
    """
    if any("12" in name for name in wheels) and any("13" in name for name in wheels):
        return Finding(
            "CUDA wheels",
            False,
            f"CUDA 12 and 13 wheels overwrite each other's cuDNN and NCCL: {', '.join(wheels)}. "
            "Make a new environment; beside torch, install mxla[cuda13].",
        )
    for name, version in wheels.items():
        if name.startswith("jax") and version != jaxlib:
            return Finding(
                "CUDA wheels", False, f"{name} {version} does not match jaxlib {jaxlib}: install {name}=={jaxlib}."
            )
    return Finding("CUDA wheels", True, ", ".join(f"{name} {version}" for name, version in wheels.items()) or "none")
