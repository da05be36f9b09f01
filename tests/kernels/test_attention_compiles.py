"""The second and third gates: the kernels lower for CUDA, and compile cleanly for sm_90a."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mxla.kernels.attention import hopper
from mxla.kernels.attention.backends import attention
from mxla.kernels.attention.mask import make_mask
from mxla.kernels.hopper import Chip
from tests.kernels import real_shapes
from tests.kernels.compile_report import TARGET, assert_clean
from tests.kernels.oracle import CASES, with_kernels
from tests.support import compile_gate, needs_cuda_wheels

QWEN_7B = 2, 4096, 28, 4, 128, 128  # Groups of 7 heads of 128, which no preset has.
GEMMA2 = [(1, 8192, 16, 8, 256, 256, 50.0), (1, 8192, 32, 16, 128, 128, 50.0)]  # With a soft-cap: the 9B and the 27B.


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernels_lower_for_cuda(case):
    def total(q, k, v):
        mask = make_mask(case.batch, case.length, causal=case.causal, window=case.window, documents_BS=case.documents)
        return with_kernels(hopper, Chip())(q, k, v, mask, 0.1, softcap=case.softcap)[0].sum()

    lowered = (
        jax.jit(jax.grad(total, (0, 1, 2))).trace(*case.arrays(jnp.bfloat16, 1)[:3]).lower(lowering_platforms=("cuda",))
    )
    assert lowered.as_text().count("custom_call @mosaic_gpu") in (2, 3)


@pytest.mark.parametrize(
    ("options", "kernels"),
    [({}, 2), ({"window": 128}, 3), ({"documents_BS": np.zeros((1, 256), int)}, 3)],
    ids=["row", "window", "documents"],
)
def test_only_a_whole_row_gets_the_fused_backward_kernel(options, kernels):
    def total(*qkv):
        return attention(*qkv, make_mask(1, 256, **options), backend="pallas", target=TARGET).sum()

    q = jax.ShapeDtypeStruct((1, 256, 1, 64), jnp.bfloat16)
    lowered = jax.jit(jax.grad(total, (0, 1, 2))).trace(q, q, q).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == kernels


@compile_gate
@needs_cuda_wheels
@pytest.mark.parametrize("part", real_shapes.PARTS)
def test_the_kernels_compile_without_spills_or_serialized_matmuls(part):
    def variant(batch, length, heads, groups, key_size, value_size, softcap=None):
        return heads == groups, key_size, value_size, softcap

    shapes = real_shapes.part(part, [*real_shapes.attention(), QWEN_7B, *GEMMA2], variant)
    assert_clean("attention", shapes, ["forward", "key_gradients", "query_gradients"])
