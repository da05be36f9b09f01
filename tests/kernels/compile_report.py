"""Compiles an operation, forward and backward, for an H100 at several shapes, and prints what fails the gate.

A program of its own, because Mosaic reports on a kernel only once in a process.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.gpu import gate, kernel_cases
from mxla.config.activation import Swiglu, is_gated
from mxla.kernels.attention import hopper
from mxla.kernels.attention.mask import make_mask
from mxla.kernels.deltanet import backends as delta_backends
from mxla.kernels.deltanet import fused as delta_fused
from mxla.kernels.fp8 import hopper as fp8_kernel
from mxla.kernels.fp8.recipe import Recipe
from mxla.kernels.hopper import chip_of
from mxla.kernels.mamba import fused
from mxla.kernels.mamba.backends import hopper_kernels
from mxla.kernels.moe import choice
from mxla.kernels.moe.backends import expert_kernels
from mxla.kernels.moe.rows import Experts
from mxla.kernels.paged import backends as paged_backends
from mxla.kernels.paged.pages import PAGE, KVRange
from mxla.kernels.scan_trial import with_gradients
from mxla.kernels.target import Target
from mxla.kernels.tuning import TABLES, read_table
from mxla.planning.aot_compile import described_gpus
from tests.kernels.oracle import with_kernels

TARGET = Target("NVIDIA untuned", True, 9.0, 132)
CHIP = chip_of(TARGET)


def attention(batch, length, heads, groups, key_size, value_size, softcap=None):
    def gradients(deterministic, *qkv):
        def total(*qkv):
            mask = make_mask(batch, length)
            return with_kernels(hopper, CHIP, deterministic=deterministic)(*qkv, mask, 0.1, softcap=softcap)[0].sum()

        return jax.grad(total, (0, 1, 2))(*qkv)

    sizes = (heads, key_size), (groups, key_size), (groups, value_size)
    arrays = [jax.ShapeDtypeStruct((batch, length, *size), jnp.bfloat16) for size in sizes]
    return lambda *qkv: [gradients(deterministic, *qkv) for deterministic in (False, True)], arrays


def activation_of(field):
    """A shape goes through JSON, so it has SwiGLU's options as a plain sequence."""
    return field if isinstance(field, str) else Swiglu(*field)


def moe(tokens, top_k, experts, width, hidden, activation):
    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    activation = activation_of(activation)
    x, parts = array("bfloat16", tokens, width), 1 + is_gated(activation)
    weights = Experts(array("bfloat16", experts, width, parts, hidden), array("bfloat16", experts, hidden, width))
    rows = (tokens * top_k // 128 + experts) * 128
    plan = array("int32", tokens, top_k), array("int32", rows, 2), array("int32", experts + 1)
    sample = choice.TrialInputs(x, x, array("float32", tokens, top_k), weights, *plan)
    return functools.partial(choice.with_gradients, expert_kernels("pallas", TARGET, activation, 1, "bfloat16")), [
        sample
    ]


def fp8(rows, experts, width, hidden):
    def products(x, w, dy, edges):
        x, w, dy = map(Recipe("blockwise").operand, (x, w, dy), range(3), [None] * 3)
        by_rows = [(x.plain, w.transposed), (dy.plain, w.plain)]
        by_experts = [(x.transposed, dy.transposed), (dy.transposed, x.transposed)]
        return [
            product(*operands, edges, jnp.bfloat16, chip=CHIP)
            for product, cases in ((fp8_kernel.by_rows, by_rows), (fp8_kernel.by_experts, by_experts))
            for operands in cases
        ]

    arrays = [jax.ShapeDtypeStruct(x, "bfloat16") for x in ((rows, width), (experts, width, hidden), (rows, hidden))]
    return products, [*arrays, jax.ShapeDtypeStruct((experts + 1,), "int32")]


def mamba(batch, length, heads, groups, head_size, state, kernels=None):
    x, b = (jax.ShapeDtypeStruct((batch, length, *size), "bfloat16") for size in ((heads, head_size), (groups, state)))
    log_decay, starts = jax.ShapeDtypeStruct(x.shape[:3], "float32"), jax.ShapeDtypeStruct(x.shape[:2], bool)
    scan = functools.partial(fused.scan, kernels=kernels or hopper_kernels(CHIP))
    return functools.partial(with_gradients, scan), [x, x, log_decay, b, b, starts]


def deltanet(batch, length, heads, groups, key_size, value_size, kernels=None):
    k, v = (
        jax.ShapeDtypeStruct((batch, length, *size), "bfloat16") for size in ((groups, key_size), (heads, value_size))
    )
    gate, starts = jax.ShapeDtypeStruct(v.shape[:3], "float32"), jax.ShapeDtypeStruct(v.shape[:2], bool)
    scan = functools.partial(delta_fused.scan, run=kernels or delta_backends.hopper_kernels(CHIP))
    return functools.partial(with_gradients, scan), [v, k, k, v, gate, gate, starts]


def paged(batch, queries, heads, groups, key_size, value_size, softcap=None):
    problem = paged_backends.PagedShape(heads, groups, key_size, value_size, "bfloat16", latent=groups == 1)
    q = jax.ShapeDtypeStruct((batch, queries, heads, key_size), "bfloat16")
    reach = KVRange(*(jax.ShapeDtypeStruct((batch, size), "int32") for size in (100, queries, queries)))
    attend = functools.partial(
        paged_backends.attention, scale=0.1, value_size=value_size, backend="pallas", target=TARGET, softcap=softcap
    )
    return attend, [q, jax.eval_shape(lambda: problem.empty(1000, PAGE, "pallas")), reach]


def swept(name, parameters):
    """A kernel of `make gpu-check` at its real size, with a candidate of `make gpu-tune`."""
    case = kernel_cases.build(name, CHIP.with_tuning({name: parameters}), toy=False)
    return case.run, jax.eval_shape(case.draw)[0]


def faults(operation, shapes, gpu="untuned"):
    """The names of the kernels, and what is wrong with them at each shape, under the tuned table of `gpu`."""
    command = [sys.executable, "-m", "tests.kernels.compile_report", gpu, operation, json.dumps(shapes)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    wrong = {str(shape): own["faults"] for shape, own in zip(shapes, found, strict=True) if own["faults"]}
    return {name for own in found for name in own["kernels"]}, wrong


def assert_clean(operation, shapes, kernels):
    """With the source's defaults, and with each committed table."""
    for gpu in ["untuned", *(path.stem for path in TABLES.glob("*.json") if read_table(path).kernels)]:
        assert faults(operation, shapes, gpu) == ({f"{operation}_{name}" for name in kernels}, {}), gpu


def report(function, arrays):
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh(described_gpus(1), ("device",)), jax.P())
    arrays = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
    with gate.ptxas_reports() as reports:
        jax.jit(function).lower(*arrays).compile()
    assert all("sm_90a" in x.ptxas for x in reports)
    return {"kernels": [x.kernel for x in reports], "faults": [fault for x in reports for fault in x.faults]}


if __name__ == "__main__":
    import nvidia

    # The wheels' ptxas. CUDA 12's comes first, which `make test-oldest` has.
    tools = [str(Path(root, name, "bin")) for name in ("cuda_nvcc", "cu13") for root in nvidia.__path__]
    os.environ["PATH"] = os.pathsep.join([*tools, os.environ["PATH"]])
    jax.config.update("jax_enable_compilation_cache", False)
    TARGET = dataclasses.replace(TARGET, kind=f"NVIDIA {sys.argv[1]}")
    CHIP = chip_of(TARGET)
    operations = {"attention": attention, "moe": moe, "mamba": mamba, "fp8": fp8, "paged": paged, "swept": swept}
    operations["deltanet"] = deltanet
    print(json.dumps([report(*operations[sys.argv[2]](*shape)) for shape in json.loads(sys.argv[3])]))
