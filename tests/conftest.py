import os
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by the commands that tests start.
ON_GPU = os.environ.get("MXLA_TEST_GPU") == "1"
if not ON_GPU:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".test_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each command would compile mxla again.


def pytest_configure(config):
    from hypothesis import settings

    if not ON_GPU and "published" not in config.option.markexpr:
        # Tiny programs take far longer to compile than to run. This lowers LLVM's effort, and leaves XLA's passes.
        os.environ.setdefault(
            "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
        )
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """GPU tests run on a GPU and the others on simulated devices. Those with another mark run on request."""

    def wanted(item):
        tier = next(
            (name for name in ("exhaustive", "published", "rehearsal", "slow") if item.get_closest_marker(name)), ""
        )
        return tier in config.option.markexpr and bool(item.get_closest_marker("gpu")) == ON_GPU

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_runtest_setup(item):
    """A GPU that is too old for a test skips it, with the reason."""
    if item.get_closest_marker("gpu"):
        import jax

        from mxla.kernels.target import Target

        target = Target.of(jax.devices()[0])
        if (item.get_closest_marker("hopper") or "pallas" in item.name) and not target.hopper:
            pytest.skip("it needs a Hopper GPU (H100, H200)")
        if target.capability < 8:
            pytest.skip("the GPU is too old: it needs NVIDIA's Ampere or later")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["MXLA_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Each holds memory maps, of which a process may have only so many."""
    yield
    import jax

    jax.clear_caches()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """About 1,100 bytes in 40 documents: a few steps make an epoch."""
    path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
    path.write_text("".join(f'{{"text": "{n} times {n} is {n * n}{", truly" * (n % 4)}."}}\n' for n in range(40)))
    return str(path)
