"""Attention's kernels for Ampere, Ada and Blackwell: what test_attention.py leaves out, and their compile gates."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu import kernel_cases
from benchmarks.gpu.kernel_list import SWEEPS
from mxla.cluster.gpus import GPUS
from mxla.kernels.attention import ampere, choice
from mxla.kernels.attention.backends import AttentionShape, attention
from mxla.kernels.attention.mask import make_mask
from mxla.kernels.hopper import INTERPRETER, Chip
from mxla.kernels.target import Target
from tests.kernels.oracle import Case, assert_matches, with_kernels
from tests.kernels.triton_gate import spills
from tests.support import exhaustive, needs_cuda_wheels


def attention_spills(gpu, heads, groups, key_size, value_size, dtype="bfloat16"):
    sizes = (heads, key_size), (groups, key_size), (groups, value_size), (heads, value_size)
    arrays = [jax.ShapeDtypeStruct((1, 8192, *size), dtype) for size in sizes]
    attend = functools.partial(attention, backend="pallas", target=Target.planned(GPUS[gpu]))
    return spills(lambda *x: choice.with_gradients(attend, *x, make_mask(1, 8192)), arrays, gpu)


def test_float16_is_right_where_one_block_sums_several_query_heads():
    one_sm = Chip(multiprocessors=1, interpreted=True)
    case = Case(1, 300, heads=4, groups=1, boundaries=(200,))
    assert_matches(with_kernels(ampere, one_sm), case, jnp.float16, 1e-3)


def test_tiles_between_documents_are_never_read():
    """Masking would not do: a weight of zero times NaN is NaN."""
    q, k, v, *_ = Case(1, 512).arrays(jnp.float32, 1.0)
    mask = make_mask(1, 512, documents_BS=np.arange(512)[None] // 256)

    def attend(*qkv):
        return with_kernels(ampere, INTERPRETER)(*qkv, 0.1)[0]

    for poisoned, clean in (slice(0, 256), slice(256, 512)), (slice(256, 512), slice(0, 256)):
        arrays = [x.at[:, poisoned].set(jnp.nan) for x in (q, k, v, q)]
        results = jax.jit(functools.partial(choice.with_gradients, attend))(*arrays, mask)
        assert all(np.isfinite(x[:, clean]).all() and np.isnan(x[:, poisoned]).all() for x in results)


@pytest.mark.parametrize(
    ("gpu", "changes", "backend"),
    [
        ("A100", {}, "pallas"),
        ("RTX-5090", {"dtype": "float16", "key_size": 256}, "pallas"),
        ("B200", {}, "cudnn"),
        ("B200", {"in_parts": True}, "pallas"),
        ("L40S", {"dtype": "float32"}, "xla"),
        ("L40S", {"value_size": 320}, "xla"),
        ("A100", {"dropout": True}, "xla"),
    ],
)
def test_each_gpu_expects_its_likeliest_backend_that_takes_the_shape(gpu, changes, backend):
    sizes = {"batch": 1, "length": 1024, "heads": 2, "groups": 1, "key_size": 64, "value_size": 64, "dtype": "bfloat16"}
    shape = AttentionShape(**sizes | changes, packed=True)
    assert choice.ATTENTION.choose("auto", [shape], Target.planned(GPUS[gpu]), trial=False).backend == backend


@needs_cuda_wheels
@pytest.mark.parametrize(("gpu", "size"), [("L40S", 128), exhaustive("A100", 64), exhaustive("A100", 256)])
def test_the_kernels_compile_without_spills(gpu, size):
    assert not attention_spills(gpu, 32, 8, size, size)


@pytest.mark.exhaustive
@needs_cuda_wheels
@pytest.mark.parametrize("gpu", ["A100", "L40S", "B200", "RTX-5090"])
def test_every_real_shape_and_every_candidate_compiles_without_spills(gpu):
    shapes = [(12, 12, 64, 64, "float16"), (8, 1, 128, 128), (16, 16, 192, 128), (16, 8, 256, 256)]
    faults = [shape for shape in shapes if attention_spills(gpu, *shape)]
    for name in (name for name in SWEEPS if name.startswith(("flash2_", "ssd_"))):
        for parameters in [{}, *SWEEPS[name]]:
            case = kernel_cases.build(name, Chip().with_tuning({name: parameters}), toy=False)
            if spills(case.run, jax.eval_shape(case.draw)[0], gpu):
                faults.append((name, parameters))
    assert faults == []
