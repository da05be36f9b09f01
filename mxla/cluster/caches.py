"""The folders in which mxla caches what it can make again, such as compiled programs and token files."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """Returns the folder of one cache: under MXLA_CACHE_DIR, or else under `mxla` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mxla"
    return Path(os.environ.get("MXLA_CACHE_DIR") or default) / name


def use_compilation_cache() -> None:
    """Turns on JAX's persistent compilation cache, in mxla's cache folder unless the user has named another."""
    import jax  # Here, so that preparing data need not wait for it.
    from jax.experimental.compilation_cache import compilation_cache

    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # On CPUs only the first process finds its programs again, and one that was loaded hangs beside a compiled one.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        compilation_cache.reset_cache()  # JAX looks for the folder only once.
