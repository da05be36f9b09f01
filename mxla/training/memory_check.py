"""Refuses a run that its devices' memory cannot hold, before XLA fails with a list of buffers."""

import math

import jax

from mxla.cluster.devices import memory_limit
from mxla.cluster.gpus import SHARE_VARIABLE, XLA_SHARE, row_of
from mxla.config import Config
from mxla.errors import InputError
from mxla.runtime.sharded_model import HOST
from mxla.training.train_step import TrainStep


class DoesNotFitError(InputError):
    def __init__(self, text: str, config: Config) -> None:
        super().__init__(text)
        self.config = config  # With all that the trainer has filled in.


def memory_bytes(compiled: jax.stages.Compiled) -> int:
    """What one device needs, without NCCL's buffers and the CUDA context."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    )


def check_state_fits(program: TrainStep) -> None:
    """It needs no compiling, so it comes before the data and the weights are read."""
    leaves = (x for x in jax.tree.leaves(program.abstract_state) if x.sharding.memory_kind != HOST)
    state = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
    _check(program, "The weights and the optimizer's state alone need", state)


def check_step_fits(program: TrainStep, step: jax.stages.Compiled) -> None:
    _check(program, "The compiled step needs", memory_bytes(step))


def _check(program: TrainStep, what: str, needed: int) -> None:
    if needed <= (limit := memory_limit(program.mesh.local_devices)):
        return
    config, layout, gpu = program.config, program.layout, row_of(program.target.kind)
    remedies = {
        # The user has set a smaller share, or the program used JAX before it called mxla.
        f"{SHARE_VARIABLE}={XLA_SHARE} in the environment": gpu and needed < gpu.budget_gib * 2**30,
        f"a train.micro_batch_size under {program.micro}": program.micro > 1,
        f"parallel.fsdp={layout.data * layout.fsdp}": layout.data > 1,
        "train.recompute=full": config.train.recompute != "full",
        "precision.moments=bfloat16": config.precision.moments != "bfloat16" and program.own_optimizer,
        "offload.optimizer=true": not config.offload.optimizer and program.own_optimizer,
        "more devices": True,
    }
    raise DoesNotFitError(
        f"{what} {needed / 2**30:.3g} GiB on each device, and XLA has {limit / 2**30:.3g}. Try "
        f"{', or '.join(remedy for remedy, helps in remedies.items() if helps)}.",
        config,
    )
