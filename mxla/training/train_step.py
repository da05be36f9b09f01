"""The compiled train and evaluation steps. Building them needs no data and no real device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.kernels.target import Kernels, Target
from mxla.layers.mtp import shift_left
from mxla.models.building import architecture_of, as_configured
from mxla.models.flops import flops_by_layer
from mxla.models.inputs import blank_inputs
from mxla.models.problems import kernel_problems
from mxla.runtime.blocks import Architecture, Arrays, Context, Mode, Statistics
from mxla.runtime.gradients import batch_gradients
from mxla.runtime.pipeline.run import Pipeline
from mxla.runtime.pipeline.schedule import schedule
from mxla.runtime.pipeline.split import split_layers
from mxla.runtime.pipeline.stages import PipelinedModel
from mxla.runtime.scanned_model import ScannedModel
from mxla.runtime.xla_options import compiler_options, gpus_per_host
from mxla.sharding.layout import AXES, BATCH, Layout, make_mesh
from mxla.sharding.sizes import micro_batch_size
from mxla.training import batches
from mxla.training.state import Scalars, TrainState, TrainStateManager

_EVERYWHERE = PartitionSpec()


def networks(
    config: Config,
    layout: Layout,
    mesh: Any,
    target: Target,
    architecture: Callable[[ModelConfig, Layout], Architecture] = architecture_of,
    *,
    trains: bool = True,
) -> tuple[ScannedModel, ScannedModel | PipelinedModel]:
    """With every block on every device, and as the steps store it. Their shapes need no mesh."""
    train, dtype = config.train, config.precision.compute_type(target.default_dtype)
    # Unrolled layers run faster and compile slower. XLA prefetches sharded weights in a loop.
    unroll = layout.size() == 1 and (target.gpu or config.model.layers <= 4) and not config.offload.activations
    scan = not unroll if train.scan_layers is None else train.scan_layers
    blocks = as_configured(architecture(config.model, layout), config, target, trains=trains, history=trains)
    how: dict[str, Any] = {"dtype": dtype, "recompute": train.recompute, "offload": config.offload.activations}
    unstaged = ScannedModel(blocks, layout, mesh, scan=scan, **how)
    if layout.pipeline == 1:
        return unstaged, unstaged
    split = split_layers(config.parallel, *flops_by_layer(config.model, train.seq_len))
    return unstaged, PipelinedModel(blocks, layout, mesh, split, **how)


class TrainStep:
    """One model, layout and optimizer."""

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any],
        optimizer: optax.GradientTransformation | None = None,
        architecture: Callable[[ModelConfig, Layout], Architecture] = architecture_of,
        *,
        trains: bool = True,
    ) -> None:
        train = config.train
        self.config = config
        self.layout, self.mesh = layout, mesh = make_mesh(config, devices)
        self.target = Target.of(devices[0], deterministic=train.deterministic)
        self.compiler_options = compiler_options(config, layout, self.target, gpus_per_host(devices))
        self._inputs = layout.spec((), BATCH)
        self.ranks = layout.size(BATCH)
        self.micro = micro_batch_size(config, layout)
        self.microbatches = train.batch_size // (self.micro * self.ranks)  # Of a whole batch.
        self.unstaged, self.network = networks(config, layout, mesh, self.target, architecture, trains=trains)
        dtype = self.network.dtype.name
        self.wire = config.precision.reduce or dtype
        if trains and not self.network.trained(self.network.slots):
            raise InputError(
                "No weight is trained: lora.targets names no projection of this model but routed experts'."
            )
        self.problems = kernel_problems(
            config.model,
            layout,
            batch=self.micro,
            length=train.seq_len,
            dtype=dtype,
            packed=config.data.isolate_documents,
            training=trains,
        )
        self.own_optimizer = optimizer is None
        self.state_manager = TrainStateManager(config, self.network, optimizer)
        self.abstract_state = self.state_manager.abstract
        self.rehearses = bool(self.network.fp8_meta(self.network.slots))

    @property
    def _rows(self) -> np.ndarray:
        """The rows of a batch as [microbatch, row]. As in Megatron, the ranks take turns."""
        return np.arange(self.config.train.batch_size).reshape(-1, self.micro * self.ranks)

    @functools.cached_property
    def own_rows(self) -> np.ndarray:
        """Those that this process's devices hold."""
        held = np.zeros(self._rows.shape[1], bool)
        shards: Any = self.network.sharding(self._inputs).addressable_devices_indices_map(self._rows.shape)
        for _, columns in shards.values():
            held[columns] = True
        return self._rows[:, held]

    def place(self, batch: Batch) -> Arrays:
        """Sends a complete batch to the devices."""
        own = self.own_rows[self.own_rows < len(batch["tokens"])]
        return self.place_own({name: x[own] for name, x in batch.items()})

    def place_own(self, batch: Batch) -> Arrays:
        """The same, given only this process's rows."""
        sharding, shape = self.network.sharding(self._inputs), self._rows.shape
        return {
            name: jax.make_array_from_process_local_data(sharding, x, (*shape, *x.shape[2:]))
            for name, x in batches.as_microbatches(batch, self.own_rows).items()
        }

    def lower_train(self, kernels: Kernels, microbatches: int | None) -> jax.stages.Lowered:
        """`(state, inputs, scalars) -> (state, metrics)`. With no count of microbatches, it reads the scalars'."""
        step = jax.jit(
            functools.partial(self._train_step, kernels, microbatches),
            donate_argnums=0,
            out_shardings=(self.state_manager.shardings, None),
        )
        scalars = Scalars(*(jax.ShapeDtypeStruct((), t) for t in (np.uint32, np.int32, np.float32, np.float32)))
        if self.config.train.reruns:
            scalars = scalars._replace(limit=scalars.lr)
        if self.config.optimizer.of_embeddings:
            scalars = scalars._replace(embedding_lr=scalars.lr)
        if self.rehearses:
            scalars = scalars._replace(rehearsal=jax.ShapeDtypeStruct((), bool))
        return self._lower(step, self.abstract_state, self._abstract_inputs(), scalars)

    def lower_evaluate(self, kernels: Kernels, mode: Mode = "evaluate") -> jax.stages.Lowered:
        """`(weights, inputs) -> the sum of the live targets' losses` or, to grade, that and the right answers."""

        def totals(statistics: Statistics) -> Array:
            loss = _total(statistics, "loss_sum")
            return jnp.stack([loss, _total(statistics, "right_answers")]) if mode == "grade" else loss

        @jax.jit
        @jax.shard_map(
            mesh=self.mesh, in_specs=(self.network.specs, self._inputs), out_specs=_EVERYWHERE, check_vma=False
        )
        def evaluate_step(weights: Arrays, inputs: Arrays) -> Array:
            network, inputs = self.network, inputs | {"loss_weights": inputs["loss_mask"]}

            def microbatch(index: Any) -> Context:
                return Context({name: x[index] for name, x in inputs.items()}, None, mode, self.layout, kernels)

            if isinstance(network, PipelinedModel):
                return totals(self._pipeline(network, weights, microbatch, len(self._rows)).statistics())
            sums = lax.map(lambda n: totals(network.forward(weights, microbatch(n))[1]), np.arange(len(self._rows)))
            return self.layout.all_reduce(sums.sum(axis=0), AXES)

        return self._lower(evaluate_step, self.abstract_state.weights, self._abstract_inputs())

    def _pipeline(
        self, stages: PipelinedModel, weights: Arrays, microbatch: Callable[[Any], Context], count: Any
    ) -> Pipeline:
        parallel, most = self.config.parallel, count if isinstance(count, int) else len(self._rows)
        plan = schedule(parallel.pipeline, parallel.pipeline_chunks, most, parallel.pipeline_schedule)
        return Pipeline(stages, plan, weights, microbatch, count)

    def _lower(self, step: Any, *arguments: Any) -> jax.stages.Lowered:
        with jax.set_mesh(self.mesh), self.network.matmul_precision():
            return step.lower(*arguments)

    def _abstract_inputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        zeros = np.zeros((1, self.config.train.seq_len), np.int32)
        blank = blank_inputs(self.config.model, *zeros.shape)
        batch = batches.validate_and_fill_batch({"tokens": zeros, "labels": zeros} | blank, self.config, None)
        inputs = batches.as_microbatches(batch, self._rows)
        return {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.network.sharding(self._inputs))
            for name, x in inputs.items()
        }

    def _train_step(
        self, kernels: Kernels, microbatches: int | None, state: TrainState, inputs: Arrays, scalars: Scalars
    ) -> tuple[TrainState, Arrays]:
        network = self.network

        @jax.shard_map(
            mesh=self.mesh,
            in_specs=(network.specs, self._inputs, _EVERYWHERE, _EVERYWHERE, _EVERYWHERE),
            out_specs=(network.differentiated(network.specs), _EVERYWHERE),
            check_vma=False,
        )
        def differentiate(
            weights: Arrays, inputs: Arrays, scalars: Scalars, live: Array, scale: Array | None
        ) -> tuple[Arrays, Statistics]:
            def normalised(mask_MBS: Array, total: Array | None = None) -> Array:
                if self.config.train.loss_average == "microbatch":
                    total = mask_MBS.sum(axis=(1, 2), keepdims=True) * (scalars.microbatches * self.ranks)
                elif total is None:
                    total = self.layout.all_reduce(mask_MBS.sum(), BATCH)
                return (mask_MBS if scale is None else scale * mask_MBS) / jnp.where(total == 0, 1, total)

            inputs = inputs | {"loss_weights": normalised(inputs["loss_mask"], live)}
            if further := [
                normalised(shift_left("loss_mask", inputs, n + 1)) for n in range(self.config.model.mtp_layers)
            ]:
                inputs["further_weights"] = jnp.stack(further, axis=-1)
            if "order_mask" in inputs:
                inputs["order_weights"] = normalised(inputs["order_mask"][..., None].astype(jnp.float32))[..., 0]
            key = jax.random.fold_in(
                jax.random.split(jax.random.key(np.uint32(self.config.train.seed)))[1], scalars.step
            )

            def microbatch(index: Any) -> Context:
                own, scope = {name: x[index] for name, x in inputs.items()}, self.config.train.micro_batch_size or 1
                return Context(own, key, "train", self.layout, kernels, scope)

            count = microbatches or scalars.microbatches
            if isinstance(network, PipelinedModel):
                pipeline = self._pipeline(network, weights, microbatch, count)
                return pipeline.gradients(self.wire, overlap=self.config.parallel.pipeline_overlap)
            return batch_gradients(network, weights, microbatch, count, self.wire)

        @jax.sharding.auto_axes(
            out_sharding=(jax.tree.map(lambda x: x.spec, self.state_manager.shardings), _EVERYWHERE)
        )
        def update(
            state: TrainState, gradients: Arrays, statistics: Statistics, scalars: Scalars, live: Array, real: Array
        ) -> tuple[TrainState, Arrays]:
            loss = _total(statistics, "loss_sum") / jnp.where(live == 0, 1, live)
            new, metrics = self.state_manager.update(state, gradients, statistics, loss, scalars)
            share = real / scalars.microbatches / (self.micro * self.ranks * self.config.train.seq_len)
            metrics |= {"loss": loss, "live_fraction": share}
            for name, x in network.by_layer(statistics).items():
                if name != "loss_sum":
                    metrics[name] = x / metrics["loss_scale"] if state.loss_scale and name.endswith("_loss") else x
            return new, metrics

        live, scale = inputs["loss_mask"].sum(), state.loss_scale.get("scale")
        real = (inputs["padding"] == 0).sum() if self.config.model.bert else live  # BERT needs all its text.
        return update(state, *differentiate(state.weights, inputs, scalars, live, scale), scalars, live, real)


def _total(statistics: Statistics, name: str) -> Array:
    return jnp.stack([found[name].sum() for found in statistics.values() if name in found]).sum()
