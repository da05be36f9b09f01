"""The folders in which mxla caches what it can make again, such as compiled programs and token files."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """Returns the folder of one cache: under MXLA_CACHE_DIR, or else under `mxla` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mxla"
    return Path(os.environ.get("MXLA_CACHE_DIR") or default) / name


def use_compilation_cache() -> None:
    """Turns on JAX's persistent compilation cache, in mxla's cache folder unless the user has named another.

    A job of several CPU processes gets no cache.
    """
    import jax  # Imported here, so that commands that only prepare data start without JAX.
    from jax.experimental.compilation_cache import compilation_cache

    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # On CPUs, only process 0 gets cache hits, so the others compile the same program afresh. A program that was
        # loaded from the cache then hangs when it runs with the freshly compiled ones. So none may use the cache.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        compilation_cache.reset_cache()  # Without this, JAX keeps the folder that it saw at its first compile.
