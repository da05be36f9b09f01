"""The train and evaluation steps as JAX programs. Building them needs no data and no real device.

A train step has two parts. Forward and backward run in one `shard_map`, in which each device sees its own shard and
every collective is written out. The optimizer update then runs on whole arrays, which XLA partitions.

`TrainStep` is the counterpart of `train_step` and `evaluate` in Megatron's training.py. To *lower* a step is to trace
it into a program that XLA can compile, which the trainer and the planner then do. A *row* is one sequence of the batch.
The `Layout` has the parallel sizes, and the `Target` is the device to compile for. `num_targets` is the number of
labels that count in the loss. The *objective* defines the loss, and *statistics* are the sums that the model's
blocks report, such as the loss itself.

The model's `specs` give each weight's `PartitionSpec` by name, and its `param_specs` describe each weight whole: shape,
dtype and role. Its methods `trained`, `fp8_meta` and `differentiated` filter any such dictionary. They keep the weights
that the optimizer updates, the amax histories of FP8's delayed scaling, and both of these.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels. `check_vma=False` turns off `shard_map`'s check of which values differ between devices, since the
collectives are written by hand.
"""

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
from mxla.layers.moe import ROUTE_IDS, ROUTES, route_ids
from mxla.models.building import architecture_of, with_freezing_lora_and_fp8
from mxla.models.flops import flops_by_layer
from mxla.models.fusion_shapes import fusion_shapes
from mxla.models.kernel_shapes import CallInput, model_kernel_shapes
from mxla.models.table import model_family
from mxla.runtime.blocks import Architecture, Arrays, Context, Mode, Statistics
from mxla.runtime.gradients import batch_gradients
from mxla.runtime.pipeline.pools import zeros_of
from mxla.runtime.pipeline.run import Pipeline
from mxla.runtime.pipeline.schedule import Schedule, schedule
from mxla.runtime.pipeline.split import split_layers
from mxla.runtime.pipeline.stages import PipelinedModel
from mxla.runtime.scanned_model import ScannedModel
from mxla.runtime.sharded_model import Totals
from mxla.runtime.statistics import MAX_LOGIT, has_loss_scale, live_weights
from mxla.runtime.xla_options import compiler_options
from mxla.sharding.layout import AXES, BATCH, Layout, make_mesh
from mxla.sharding.sizes import micro_batch_size
from mxla.training.batches import as_microbatches, validate_and_fill_batch
from mxla.training.objectives import objective_of
from mxla.training.objectives.cross_entropy import sum_statistic
from mxla.training.objectives.custom import LossFunction
from mxla.training.objectives.distillation import TEACHER_TABLE, Distillation
from mxla.training.objectives.head import LOGPROBS, REFERENCE_LOGPROBS, HeadObjective
from mxla.training.state import Scalars, TrainState, TrainStateManager

_REPLICATED = PartitionSpec()


def build_sharded_models(
    config: Config,
    layout: Layout,
    mesh: Any,
    target: Target,
    architecture: Callable[[ModelConfig, Layout], Architecture] = architecture_of,
    *,
    trains: bool = True,
) -> tuple[ScannedModel, ScannedModel | PipelinedModel]:
    """Builds the sharded model twice: without pipeline stages, and in the form that the steps run.

    Without pipeline parallelism the two are the same object. Their shapes are known even if `mesh` is None.
    `architecture` returns the model's list of blocks. `trains=False` builds a model that is only evaluated.
    """
    train = config.train
    dtype = config.precision.compute_type(target.default_dtype)
    # Unrolled layers run faster but compile slower. Several devices keep the loop over the layers (the scan), in which
    # XLA prefetches sharded weights.
    unroll = layout.size() == 1 and (target.gpu or config.model.layers <= 4) and not config.offload.activations
    scan = not unroll if train.scan_layers is None else train.scan_layers
    blocks = with_freezing_lora_and_fp8(
        architecture(config.model, layout), config, target, trains=trains, keeps_amax_history=trains
    )
    options: dict[str, Any] = {"dtype": dtype, "recompute": train.recompute, "offload": config.offload.activations}
    unstaged = ScannedModel(blocks, layout, mesh, scan=scan, **options)
    if layout.pipeline == 1:
        return unstaged, unstaged
    split = split_layers(config.parallel, *flops_by_layer(config.model, train.seq_len))
    return unstaged, PipelinedModel(blocks, layout, mesh, split, **options)


class TrainStep:
    """Lowers the train and evaluation steps of one model, parallel layout and optimizer. It holds no weights.

    `optimizer` replaces the built-in one, and `loss` the objective. With `trains=False`, only the evaluation step
    may be used.
    """

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any],
        optimizer: optax.GradientTransformation | None = None,
        architecture: Callable[[ModelConfig, Layout], Architecture] = architecture_of,
        *,
        trains: bool = True,
        loss: LossFunction | None = None,
    ) -> None:
        train = config.train
        self.config = config
        self.objective = objective_of(config, loss)
        self._head_loss = self.objective.head_loss if isinstance(self.objective, HeadObjective) else None
        layout, mesh = make_mesh(config, devices)
        self.layout = layout
        self.mesh = mesh
        self.target = Target.of(devices[0], deterministic=train.deterministic).leaving(layout.nccl_sms)
        self.compiler_options = compiler_options(config, layout, self.target)
        self._input_spec = layout.spec((), BATCH)  # Inputs are [microbatch, row, ...]. Only the rows are sharded.
        self.data_parallel_size = layout.size(BATCH)  # `BATCH` names the data-parallel axes, FSDP included.
        self.micro_batch_size = micro_batch_size(config, layout)  # The rows that one of those ranks takes at a time.
        self.rows_per_microbatch = self.micro_batch_size * self.data_parallel_size
        # The number of gradient accumulation steps, once any batch size ramp-up is over.
        self.microbatches = train.batch_size // self.rows_per_microbatch
        # The steps run `sharded_model`. `unstaged` is the same model without pipeline stages, for `Trainer.model`.
        self.unstaged, self.sharded_model = build_sharded_models(
            config, layout, mesh, self.target, architecture, trains=trains
        )
        dtype = self.sharded_model.dtype.name
        # The dtype in which gradients travel between devices.
        self.grad_reduce_dtype = config.precision.reduce or dtype
        if trains and not self.sharded_model.trained(self.sharded_model.param_specs):
            raise InputError(
                "No weight is trained: lora.targets matches no projection of this model. "
                "Use all-linear, which also reaches routed experts."
            )
        # The shapes at which each operation's kernel is called.
        self.kernel_shapes = model_kernel_shapes(
            config.model,
            layout,
            CallInput(
                sequences=self.micro_batch_size,
                seq_len=train.seq_len,
                dtype=dtype,
                packed=config.data.isolate_documents,
                training=trains,
                needs_lse=trains and config.tracks_attention_logits,
                fp8=config.precision.compute == "fp8",
            ),
        )
        self.kernel_shapes |= fusion_shapes(config, layout, self.target, training=trains)
        self.has_builtin_optimizer = optimizer is None
        self.state_manager = TrainStateManager(config, self.sharded_model, optimizer)
        self.abstract_state = self.state_manager.abstract  # The state's shapes and shardings, without values.
        # Whether the state holds amax histories, as it does under FP8's delayed scaling.
        self.has_fp8_histories = bool(self.sharded_model.fp8_meta(self.sharded_model.param_specs))

    @property
    def microbatches_vary(self) -> bool:
        """Whether a step may have fewer than `microbatches`: in a batch size ramp-up, or if its rollouts pack well."""
        return bool(self.config.train.rampup) or (self.objective.is_on_policy and self.microbatches > 1)

    @property
    def _global_rows(self) -> np.ndarray:
        """The row numbers of a global batch as [microbatch, row]. As in Megatron, the ranks take turns."""
        return np.arange(self.config.train.batch_size).reshape(-1, self.rows_per_microbatch)

    @functools.cached_property
    def local_rows(self) -> np.ndarray:
        """The numbers of the global batch's rows that this process's devices hold, as [microbatch, row]."""
        rows = self._global_rows
        is_local = np.zeros(rows.shape[1], bool)
        shards: Any = self.sharded_model.sharding(self._input_spec).addressable_devices_indices_map(rows.shape)
        for _, columns in shards.values():
            is_local[columns] = True
        return rows[:, is_local]

    def place(self, batch: Batch) -> Arrays:
        """Sends a validated global batch to the devices, as microbatches. A short one is filled up with padding."""
        rows = self.local_rows[self.local_rows < len(batch["tokens"])]
        return self.place_local({name: array[rows] for name, array in batch.items()})

    def place_local(self, batch: Batch) -> Arrays:
        """Sends this process's rows (`local_rows`) to its devices, as its share of the global microbatches."""
        sharding = self.sharded_model.sharding(self._input_spec)
        shape = self._global_rows.shape
        return {
            name: jax.make_array_from_process_local_data(sharding, array, (*shape, *array.shape[2:]))
            for name, array in as_microbatches(batch, self.local_rows, self.config, self.objective).items()
        }

    def lower_train(self, kernels: Kernels, static_microbatches: int | None) -> jax.stages.Lowered:
        """Lowers `(state, inputs, scalars) -> (state, metrics)`, which overwrites the given state's buffers.

        `kernels` names each operation's backend, which the caller has chosen for `self.kernel_shapes`.
        `scalars` are the values that change each step, such as the learning rate.
        `static_microbatches` is the number of gradient accumulation steps to compile in, normally `self.microbatches`.
        With None, the program reads it from `scalars.microbatches`, and so can run every step of a batch size ramp-up.

        `inputs` come from `place` or `place_local`. The metrics include the mean `loss`, `grad_norm`, each layer's
        statistics, and `skipped`, which is true if no update was made, as after a loss or gradient that is not finite.
        They cover the global batch, and are the same on every rank.
        """
        step = jax.jit(
            functools.partial(self._train_step, kernels, static_microbatches),
            donate_argnums=0,
            out_shardings=(self.state_manager.shardings, None),
        )
        return self._lower(step, self.abstract_state, self.abstract_inputs(), self._abstract_scalars())

    def lower_evaluate(self, kernels: Kernels, mode: Mode = "evaluate") -> jax.stages.Lowered:
        """Lowers `(weights, inputs) -> the loss, summed over the global batch's labels that count`.

        `mode` is "evaluate" or "accuracy". With the latter, the result is a pair: that sum, and the number of
        fine-tuning examples for which the likeliest token is the label throughout the reply. For an objective
        with `means`, the sums of those follow the loss. If the state has a `reference`, that is a third argument.
        """
        sharded_model = self.sharded_model
        count = self.microbatches

        def totals(statistics: Statistics) -> Array:
            loss = self.objective.loss_sum(statistics)
            others = ("right_answers",) if mode == "accuracy" else self.objective.means
            return jnp.stack([loss, *(sum_statistic(statistics, name) for name in others)]) if others else loss

        abstract_inputs = self.abstract_inputs()
        references = [] if self.abstract_state.reference is None else [self.abstract_state.reference]

        @jax.jit
        @jax.shard_map(
            mesh=self.mesh,
            in_specs=(sharded_model.specs, *map(_specs_of, (abstract_inputs, *references))),
            out_specs=_REPLICATED,
            check_vma=False,
        )
        def evaluate_step(weights: Arrays, inputs: Arrays, reference: Arrays | None = None) -> Array:
            inputs = inputs | self._reference_logprobs(kernels, weights, reference, inputs, count)
            inputs = inputs | self.objective.evaluation_loss_weights(inputs)  # These are loss weights, not parameters.

            def microbatch(index: Any) -> Context:
                return Context(_select(inputs, index), None, mode, self.layout, kernels, head_loss=self._head_loss)

            if isinstance(sharded_model, PipelinedModel):  # A pipeline sums its statistics over the devices itself.
                return totals(self._pipeline(sharded_model, weights, microbatch, count).statistics())

            def microbatch_totals(index: Array) -> Array:
                _, statistics = sharded_model.forward(weights, microbatch(index))
                return totals(statistics)

            sums = lax.map(microbatch_totals, np.arange(count))
            return self.layout.all_reduce(sums.sum(axis=0), AXES)

        return self._lower(evaluate_step, self.abstract_state.weights, abstract_inputs, *references)

    def _train_step(
        self, kernels: Kernels, static_microbatches: int | None, state: TrainState, inputs: Arrays, scalars: Scalars
    ) -> tuple[TrainState, Arrays]:
        """One optimizer step: the gradients of all microbatches, then the update."""
        sharded_model = self.sharded_model
        objective = self.objective
        train = self.config.train

        @jax.shard_map(
            mesh=self.mesh,
            in_specs=(
                sharded_model.specs,
                *map(_specs_of, (self.abstract_inputs(), self.abstract_state.reference)),
                *[_REPLICATED] * 3,
            ),
            out_specs=(sharded_model.differentiated(sharded_model.specs), _REPLICATED),
            check_vma=False,
        )
        def differentiate(
            weights: Arrays,
            inputs: Arrays,
            reference: Arrays | None,
            scalars: Scalars,
            num_targets: Array,
            loss_scale: Array | None,
        ) -> tuple[Arrays, Statistics]:
            """Runs all microbatches forward and backward, and returns this device's shards of the gradients.

            `weights` and `inputs` are local shards. The gradients and the statistics are already summed over devices.
            """
            count = static_microbatches or scalars.microbatches
            inputs = inputs | self._reference_logprobs(kernels, weights, reference, inputs, count)
            # These are loss weights: each label's factor in the loss, so that gradients need only be summed.
            inputs = inputs | objective.training_loss_weights(
                inputs, self.layout, num_targets=num_targets, microbatches=scalars.microbatches, loss_scale=loss_scale
            )
            if self.config.model.has_custom_blocks:
                inputs |= live_weights(inputs["loss_mask"], self.layout, loss_scale)
            # Dropout depends on the seed and the step alone, so a resumed run repeats it. It starts from a split of the
            # seed's key, since the initial weights are drawn from that key itself (`runtime/sharded_model.py`).
            run_key = jax.random.split(jax.random.key(np.uint32(train.seed)))[1]
            # All microbatches get this key. Dropout folds in each row's number in the global batch.
            key = jax.random.fold_in(run_key, scalars.step)
            # An auxiliary loss, such as MoE's load balancing, is taken over this many rows. It is not
            # `self.micro_batch_size`, whose default depends on the layout and would make the loss depend on it too.
            aux_loss_rows = train.micro_batch_size or 1

            def context(mode: Mode, totals: Totals | None, index: Any) -> Context:
                selected = _select(inputs, index)
                if ROUTES in selected:
                    selected[ROUTE_IDS] = jnp.asarray(route_ids(self.unstaged))
                return Context(
                    selected,
                    key if objective.uses_dropout else None,
                    mode,
                    self.layout,
                    kernels,
                    aux_loss_group=aux_loss_rows,
                    totals=totals,
                    z_loss=train.z_loss,
                    head_loss=self._head_loss,
                    tracks_logits=self.config.tracks_attention_logits and mode == "train",
                )

            totals = None
            if sharded_model.needs_totals:
                totals = sharded_model.totals(
                    self._statistics(weights, functools.partial(context, "count", None), count)
                )
            microbatch = functools.partial(context, "train", totals)
            if isinstance(sharded_model, PipelinedModel):
                pipeline = self._pipeline(sharded_model, weights, microbatch, count)
                return pipeline.gradients(self.grad_reduce_dtype, overlap=self.config.parallel.pipeline_overlap)
            return batch_gradients(sharded_model, weights, microbatch, count, self.grad_reduce_dtype)

        loss_scale = state.loss_scale.get("scale")  # The scaler's state is an empty dictionary except under float16.
        state_specs = jax.tree.map(lambda sharding: sharding.spec, self.state_manager.shardings)

        # Within `auto_axes`, XLA chooses the shardings and inserts the collectives.
        @jax.sharding.auto_axes(out_sharding=(state_specs, _REPLICATED))
        def update(
            state: TrainState,
            gradients: Arrays,
            statistics: Statistics,
            scalars: Scalars,
            num_targets: Array,
            useful_tokens: Array,
            is_idle: Array | None,
        ) -> tuple[TrainState, Arrays]:
            """Applies the optimizer, and returns the new state and the step's metrics."""
            loss = objective.loss(statistics, num_targets)
            new_state, metrics = self.state_manager.update(state, gradients, statistics, loss, scalars, is_idle)
            microbatches = self.microbatches if objective.is_on_policy else scalars.microbatches
            live_fraction = useful_tokens / microbatches / (self.rows_per_microbatch * train.seq_len)
            metrics |= {"loss": loss, "live_fraction": live_fraction}
            for name, value in sharded_model.by_layer(statistics).items():
                if name == "loss_sum":  # The LM head's, which is reported as `loss` above.
                    continue
                if name in objective.means:
                    value = value.sum() / jnp.maximum(num_targets, 1)
                if name == MAX_LOGIT:
                    value = value.max(axis=-1)  # Over the heads.
                is_scaled = loss_scale is not None and has_loss_scale(name)
                metrics[name] = value / metrics["loss_scale"] if is_scaled else value
            return new_state, metrics

        num_targets = objective.count_targets(inputs)
        # The metric `live_fraction` is the batch's share of useful tokens: the targets or, for BERT, all but padding.
        useful_tokens = objective.count_useful_tokens(inputs, num_targets)
        gradients, statistics = differentiate(state.weights, inputs, state.reference, scalars, num_targets, loss_scale)
        is_idle = objective.has_nothing_to_learn(inputs)
        return update(state, gradients, statistics, scalars, num_targets, useful_tokens, is_idle)

    def _reference_logprobs(
        self, kernels: Kernels, weights: Arrays, reference: Arrays | None, inputs: Arrays, count: Any
    ) -> Arrays:
        """Runs the starting model forward, and returns the input `REFERENCE_LOGPROBS`, if the state has a `reference`.

        That model shares the frozen weights, so under LoRA it takes no memory.
        """
        if reference is None:
            return {}
        assert isinstance(self.objective, HeadObjective)
        report = self.objective.report_logprobs
        specs = self.sharded_model.param_specs
        adapters = {key: jnp.zeros_like(weights[key]) for key, spec in specs.items() if spec.role == "adapter"}
        without_routes = {name: array for name, array in inputs.items() if name != ROUTES}

        def microbatch(index: Any) -> Context:
            return Context(_select(without_routes, index), None, "evaluate", self.layout, kernels, head_loss=report)

        statistics = self._statistics(weights | adapters | reference, microbatch, count)
        (logprobs,) = (of_block[LOGPROBS] for of_block in statistics.values() if LOGPROBS in of_block)
        return {REFERENCE_LOGPROBS: logprobs[inputs["rows"]]}

    def _statistics(self, weights: Arrays, microbatch: Callable[[Any], Context], count: Any) -> Statistics:
        """Runs all microbatches forward, and returns the statistics, summed over microbatches and devices."""
        sharded_model = self.sharded_model
        if isinstance(sharded_model, PipelinedModel):
            return self._pipeline(sharded_model, weights, microbatch, count).statistics()

        def counted(index: Any) -> Statistics:
            _, statistics = sharded_model.forward(weights, microbatch(index))
            return statistics

        zeros = zeros_of(jax.eval_shape(counted, 0))
        sums = lax.fori_loop(0, count, lambda index, sums: jax.tree.map(jnp.add, sums, counted(index)), zeros)
        return self.layout.all_reduce(sums, AXES)

    def _pipeline(
        self, sharded_model: PipelinedModel, weights: Arrays, microbatch: Callable[[Any], Context], count: Any
    ) -> Pipeline:
        """Sets up the pipeline for `count` microbatches.

        During a batch size ramp-up, `count` is known only at run time. The schedule is then that of the full batch.
        """
        table = self.pipeline_schedule(count if isinstance(count, int) else self.microbatches)
        return Pipeline(sharded_model, table, weights, microbatch, count)

    def pipeline_schedule(self, microbatches: int) -> Schedule:
        """Returns the tables of the pipeline's schedule for so many microbatches."""
        parallel = self.config.parallel
        combined = self.layout.combined_passes
        return schedule(
            parallel.pipeline, parallel.pipeline_chunks, microbatches, parallel.pipeline_schedule, combined=combined
        )

    def _lower(self, step: Any, *arguments: Any) -> jax.stages.Lowered:
        with jax.set_mesh(self.mesh), self.sharded_model.matmul_precision():
            return step.lower(*arguments)

    def abstract_inputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes, dtypes and sharding of a step's inputs, found by preparing a blank row like a real batch."""
        zeros = np.zeros((1, self.config.train.seq_len), np.int32)
        blank = model_family(self.config.model).blank_inputs(*zeros.shape)
        blank |= {"tokens": zeros, "labels": zeros} | self.objective.blank_fields()
        batch = validate_and_fill_batch(blank, self.config, None, self.objective)
        of_teacher: dict[str, jax.ShapeDtypeStruct] = {}
        if isinstance(self.objective, Distillation):
            of_teacher = self.objective.teacher_inputs(self.sharded_model, self._global_rows.shape)
        return of_teacher | {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self.sharded_model.sharding(self._input_spec))
            for name, array in as_microbatches(batch, self._global_rows, self.config, self.objective).items()
        }

    def _abstract_scalars(self) -> Scalars:
        """The scalars that this run's step takes. Those of features that are off stay None."""
        float32 = jax.ShapeDtypeStruct((), np.float32)
        return Scalars(
            step=jax.ShapeDtypeStruct((), np.uint32),
            microbatches=jax.ShapeDtypeStruct((), np.int32),
            lr=float32,
            weight_decay=float32,
            # A step whose loss is above this limit leaves the state as it was, so that it can be run again and
            # compared, as by Megatron's rerun state machine.
            loss_limit=float32 if self.config.train.reruns else None,
            # If true, the step only fills FP8's amax histories.
            fp8_warmup=jax.ShapeDtypeStruct((), bool) if self.has_fp8_histories else None,
            embedding_lr=float32 if self.config.optimizer.embedding_schedule else None,
        )


def _specs_of(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding.spec, abstract)


def _select(inputs: Arrays, index: Any) -> Arrays:
    """Takes one microbatch out of inputs that are shaped [microbatch, row, ...]. A teacher's table serves them all."""
    return {name: array if name == TEACHER_TABLE else array[index] for name, array in inputs.items()}
