"""The second and third gates of a kernel that is written for Pallas's Triton backend."""

import jax

from benchmarks.gpu import gate
from mxla.cluster.gpus import GPUS
from mxla.planning.aot_compile import described_gpus


def lowered(function, arrays, gpu):
    mesh = jax.sharding.Mesh(described_gpus(1, GPUS[gpu]), ("device",))
    sharding = jax.NamedSharding(mesh, jax.P())
    arrays = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
    on_device = jax.shard_map(function, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    with jax.set_mesh(mesh):
        return jax.jit(on_device).lower(*arrays)


def spills(function, arrays, gpu):
    """Compiles for this GPU, which raises if a kernel needs more shared memory than it has."""
    program = lowered(function, arrays, gpu)
    assert "triton" in program.as_text()
    return gate.triton_spills(program)
