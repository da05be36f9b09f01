"""Checks of the installation."""

import platform
from collections.abc import Iterator
from typing import NamedTuple

from mxla.cluster.caches import cache_folder
from mxla.cluster.devices import find_devices, installed
from mxla.errors import InputError


class Finding(NamedTuple):
    subject: str
    ok: bool
    detail: str


def installation() -> Iterator[Finding]:
    versions = installed("mxla|jax|jaxlib|flax|optax|orbax-checkpoint")
    yield Finding(
        "versions", True, ", ".join([f"Python {platform.python_version()}", *(f"{n} {v}" for n, v in versions.items())])
    )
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
