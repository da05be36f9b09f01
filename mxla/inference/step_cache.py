"""Keeps a server's compiled steps on disk, so that its next start neither traces nor compiles them.

JAX's own cache is keyed by the traced program, and tracing is most of a warm start. Here the key is all that a program
is made from: mxla's source, the settings, the step's sizes and kernels, the libraries, their options and the devices.
Like JAX's cache, the files are executable code, and the folder must be the user's own.

It is for CPUs. A GPU's kernels may need what their lowering sets up, so there JAX's cache is used.
"""

import functools
import hashlib
import importlib.metadata
import logging
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path

import jax
from jax._src.lib import xla_client
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

from mxla.cluster.caches import cache_folder
from mxla.config import Config
from mxla.inference.step import CompiledStep, DecodeStep

_log = logging.getLogger(__name__)


class StepCache:
    """The stored programs of one `DecodeStep`, by batch shape. A fault of the disk costs only a compilation."""

    def __init__(self, config: Config, step: DecodeStep) -> None:
        self._devices = list(step.sharded_model.mesh.devices.flat)
        facts = (
            _source_digest(),
            config.model_dump_json(),
            (step.limits, step.kernels, step.mtp, step.sharded_model.layout),
            [importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "numpy")],
            (self._devices, self._devices[0].client.platform_version),
            xla_client.get_topology_for_devices(self._devices).fingerprint(),  # Includes a CPU's instruction sets.
            sorted(jax.config.values.items()),
            sorted(x for x in os.environ.items() if x[0].startswith(("XLA_", "MOSAIC_", "NVIDIA_TF32"))),
        )
        self._folder = cache_folder("steps") / hashlib.sha256(repr(facts).encode()).hexdigest()

    def has(self, shape: tuple[int, int]) -> bool:
        return os.path.isfile(self._file(shape))

    def get(self, shape: tuple[int, int], compile_step: Callable[[], CompiledStep]) -> CompiledStep:
        """Returns the stored step, or else compiles and stores it."""
        if stored := self._load(shape):
            return stored
        # A CPU's program that JAX's cache has loaded would be stored without its machine code.
        _use_jax_cache(False)
        try:
            step = compile_step()
        finally:
            _use_jax_cache(True)
        self._store(shape, step)
        return step

    def _load(self, shape: tuple[int, int]) -> CompiledStep | None:
        """Returns the stored step, or None if there is none that can be read."""
        if not self.has(shape):
            return None
        try:
            content = self._file(shape).read_bytes()
            if hashlib.sha256(content[32:]).digest() != content[:32]:
                raise ValueError("its checksum differs")
            (executable, inputs, outputs), output_like = pickle.loads(content[32:])
            program = serialize_executable.deserialize_and_load(
                executable, inputs, outputs, execution_devices=self._devices
            )
        except Exception as error:  # The loader can raise anything.
            _log.warning("compiling again, as %s cannot be loaded: %s", self._file(shape), error)
            return None
        return CompiledStep(program, output_like)

    def _store(self, shape: tuple[int, int], step: CompiledStep) -> None:
        try:
            content = pickle.dumps((serialize_executable.serialize(step.program), step.output_like))
            self._folder.mkdir(parents=True, exist_ok=True)
            unfinished = self._folder / uuid.uuid4().hex
            unfinished.write_bytes(hashlib.sha256(content).digest() + content)
            unfinished.replace(self._file(shape))
        except Exception as error:  # Not every program can be serialized.
            _log.warning("a compiled step cannot be kept for the next start: %s", error)

    def _file(self, shape: tuple[int, int]) -> Path:
        return self._folder / "{}x{}".format(*shape)


def _use_jax_cache(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()


@functools.cache
def _source_digest() -> str:
    """Returns a digest of mxla's code and of its tables of tuned kernels."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for file in sorted([*package.rglob("*.py"), *package.glob("kernels/tuned/*.json")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()
