"""Post-training quantization: finds the weights' scales, and measures the held-out loss before and after.

`Quantizer` calls it for `mxla export --quantize`. A block is one step of the model: the embedding, one layer's
attention or MLP, or the LM head. Its definition is an `AbstractModule`, the module without weights. What a block hands
to the next, such as the hidden states, is its "carry".

All samples go through one block before the next block is read, so one device can quantize a model of any depth.

Array names end in their dimensions: B batch, S sequence, D a matrix's inputs, F an expert's hidden size, K the experts
that a token chooses, E all experts, and P the parts of an up projection (gate and value, or only one).

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from mxla.checkpoint.source import Weights
from mxla.config.model import ModelConfig
from mxla.data.sampling.rows import Batch
from mxla.errors import InputError
from mxla.formats.huggingface.compressed import LARGEST, Quantization, QuantizedDtype, quantize_values
from mxla.kernels.moe.rows import hidden_units
from mxla.kernels.target import Kernels
from mxla.layers.linear import Linear, Projection
from mxla.layers.routed_experts import RoutedExperts
from mxla.models.decoder.architecture import decoder
from mxla.runtime.blocks import Arrays, Context
from mxla.runtime.stacked_modules import AbstractModule
from mxla.sharding.layout import Layout

# The candidates for a scale, as multiples of the smallest scale that clips nothing. INT8 may clip a little for a finer
# grid. For FP8, each factor between 1 and 2 gives another grid that is just as fine.
_SCALE_FACTORS = {
    "int8": (1, 0.995, 0.99, 0.98, 0.97, 0.95, 0.92, 0.88),
    "fp8": tuple(2 ** (step / 16) for step in range(16)),
}
_MIN_SCALE = 1e-20  # The scale of values that are all zero.


class Calibrated(NamedTuple):
    """The result of a calibration."""

    quantization: Quantization
    before: float  # The held-out samples' mean loss with the original weights.
    after: float  # Their mean loss once the model is quantized.


class _Stream:
    """Batches on their way through the model, each with its carry from the last block that it passed."""

    def __init__(self, batches: Sequence[Batch], run_block: Callable[..., Any], *, quantize_inputs: bool) -> None:
        self._batches = batches
        self._run_block = run_block
        self._quantize_inputs = quantize_inputs
        self._carries: list[Arrays] = [{} for _ in batches]

    def pass_through(
        self, block: AbstractModule, arrays: Arrays, shared_arrays: Mapping[str, Arrays]
    ) -> tuple[Any, list[Arrays]]:
        """Runs the next block on all batches, through `run_block`, which is the jitted `_run_block`.

        Returns the sum of the block's losses, and for each batch the summed squares of each matrix's inputs, by path.
        """
        total_loss = 0
        squares_by_batch = []
        for index, batch in enumerate(self._batches):
            self._carries[index], loss, input_squares = self._run_block(
                block, self._quantize_inputs, arrays, shared_arrays, self._carries[index], batch
            )
            loss, input_squares = jax.device_get((loss, input_squares))
            total_loss += loss
            squares_by_batch.append(input_squares)
        return total_loss, squares_by_batch


def calibrate(
    weights: Weights,
    model: ModelConfig,
    dtype: str,
    *,
    kind: QuantizedDtype,
    spared: Sequence[str],
    samples: Sequence[Batch],
    held_out: Sequence[Batch],
    advance: Callable[[int], None],
) -> Calibrated:
    """Finds a scale for each output channel of the blocks' matrices, from their inputs on `samples`.

    `kind` is the quantized type, "fp8" or "int8", and `dtype` the export's floating-point type. The scales are numbers
    that `dtype` holds exactly, since a loader may cast them to it. The loss is measured on `held_out`. `advance(1)`
    reports progress after each block.

    The embedding, the LM head, routers, multi-token prediction layers and weights whose names end in one of `spared`
    get no scales, and so are not quantized. Raises `InputError` if a matrix's inputs are not finite.
    """
    architecture = decoder(model, Layout())  # The default layout is one device.
    define = functools.cache(AbstractModule)  # Equal blocks share a definition, so that they share a compiled program.
    # Shared modules are those that several blocks use, such as a tied embedding.
    shared_modules = {name: define(build) for name, build, _ in architecture.shared}
    shared_arrays = {name: _read_arrays(weights, name, module) for name, module in shared_modules.items()}
    blocks = []  # Each block's name and definition, in the order in which they run.
    # A group is a pattern of blocks that repeats. Each stack in it is one block, with the layer `indices` that have it.
    for group in architecture.scan_groups:
        for repeat in range(len(group[0].indices)):
            for stack in group:
                blocks.append((stack.name.format(stack.indices[repeat]), define(stack.build)))
    head_name, _ = blocks[-1]

    run_block = jax.jit(functools.partial(_run_block, shared_modules), static_argnums=(0, 1))
    calibration = _Stream(samples, run_block, quantize_inputs=False)
    original = _Stream(held_out, run_block, quantize_inputs=False)
    # An FP8 export quantizes the activations too, and an INT8 export only the weights.
    quantized = _Stream(held_out, run_block, quantize_inputs=kind == "fp8")

    scales: dict[str, np.ndarray] = {}
    for name, block in blocks:
        arrays = _read_arrays(weights, name, block)
        squares_by_batch: list[Arrays] = []
        if name != head_name:
            _, squares_by_batch = calibration.pass_through(block, arrays, shared_arrays)
        loss_before, _ = original.pass_through(block, arrays, shared_arrays)
        matrix_paths = list(squares_by_batch[0]) if squares_by_batch else []
        for path in matrix_paths:
            weight_name = f"{name}.{path}"
            if weight_name.endswith(tuple(spared)):
                continue
            # Only the ratios between the input channels affect the scales, so this need not be a mean per token.
            mean_squares = np.mean([input_squares[path] for input_squares in squares_by_batch], axis=0)
            if not np.isfinite(mean_squares).all():
                raise InputError(f"The inputs of {weight_name} are not finite: the model's weights are damaged.")
            scales[weight_name] = np.asarray(_scales(arrays[path], mean_squares, kind, dtype))
            arrays[path] = _fake_quantize(arrays[path], scales[weight_name], kind)
        loss_after, _ = quantized.pass_through(block, arrays, shared_arrays)
        advance(1)

    # The losses are now those of the last block, which is the LM head.
    tokens = sum(batch["loss_mask"].sum() for batch in held_out)
    return Calibrated(Quantization(kind, scales), float(loss_before / tokens), float(loss_after / tokens))


def _read_arrays(weights: Weights, name: str, module: AbstractModule) -> Arrays:
    """Reads the weights of the module called `name` in float32, by their paths within the module.

    Saved weights lack the vocabulary's padding, so rows of zeros are added where the module has more rows.
    """
    arrays = {}
    for path, variable in module.variables.items():
        array = jnp.asarray(weights[f"{name}.{path}"].read(), jnp.float32)
        missing_rows = variable.shape[0] - len(array)
        if missing_rows > 0:
            array = jnp.pad(array, [(0, missing_rows)] + [(0, 0)] * (array.ndim - 1))
        arrays[path] = array
    return arrays


def _fake_quantize(array: Array, scale: Any, kind: QuantizedDtype) -> Array:
    """Quantizes an array and dequantizes it again, which leaves it in its own type with the rounding error."""
    return quantize_values(array, scale, kind).astype(array.dtype) * scale


@functools.partial(jax.jit, static_argnums=(2, 3))
def _scales(weight: Array, squares_D: Array, kind: QuantizedDtype, dtype: str) -> Array:
    """Returns for each output channel the candidate scale that gives the least squared error in that output.

    The first axis of `weight` is its inputs, which are taken to be uncorrelated and to have the squares `squares_D`.
    For a stack of experts, both arrays have a leading axis of experts, and each expert gets scales of its own.
    """

    def expert_scales(expert: tuple[Array, Array]) -> Array:
        expert_weight, expert_squares_D = expert
        return _scales(expert_weight, expert_squares_D, kind, dtype)

    def output_error(scale: Array) -> Array:
        squared_errors = (_fake_quantize(weight, scale, kind) - weight) ** 2
        return jnp.tensordot(squares_D, squared_errors, 1)

    if squares_D.ndim > 1:
        return lax.map(expert_scales, (weight, squares_D))
    dtype_info = jnp.finfo(dtype)
    absmax_scale = jnp.abs(weight).max(axis=0) / LARGEST[kind]  # The smallest scale that clips nothing.
    candidates = jnp.tensordot(jnp.array(_SCALE_FACTORS[kind]), absmax_scale, 0)
    candidates = jnp.maximum(candidates, max(float(dtype_info.tiny), _MIN_SCALE))
    candidates = lax.reduce_precision(candidates, dtype_info.nexp, dtype_info.nmant)
    errors = lax.map(output_error, candidates)
    return jnp.take_along_axis(candidates, errors.argmin(axis=0)[None], axis=0)


def _run_block(
    shared_modules: Mapping[str, AbstractModule],
    definition: AbstractModule,
    quantize_inputs: bool,
    arrays: Arrays,
    shared_arrays: Mapping[str, Arrays],
    carry: Arrays,
    batch: Arrays,
) -> tuple[Arrays, Array, Arrays]:
    """Runs one block on one batch, and observes the inputs of its matrices as forward pre-hooks would.

    Returns the new carry, the summed loss and, by each matrix's path, its squared inputs summed over the tokens. Those
    paths, such as "qkv.weight", are keys of `arrays`, and `calibrate` quantizes only the matrices that have one.
    With `quantize_inputs`, the matrices get their inputs rounded to FP8, with a scale for each token.
    """
    block = _with_arrays(definition, arrays)
    input_squares = {}

    def observe(x_BSD: Array) -> tuple[Array, Array]:
        """Returns the input that the matrix is to get, and the original input's summed squares."""
        scale_BS1 = jnp.maximum(jnp.abs(x_BSD).max(axis=2, keepdims=True) / LARGEST["fp8"], _MIN_SCALE)
        squares_D = jnp.where(batch["padding"][..., None], 0, x_BSD**2).sum(axis=(0, 1))
        if quantize_inputs:
            x_BSD = _fake_quantize(x_BSD, scale_BS1, "fp8")
        return x_BSD, squares_D

    # These two stand in for a module, so after `path` and the module they must take the arguments of its `__call__`.
    def observed_linear(path: str, linear: Callable[..., Array], x_BSD: Array, *other_args: Any) -> Array:
        x_BSD, input_squares[f"{path}.weight"] = observe(x_BSD)
        return linear(x_BSD, *other_args)

    def observed_experts(
        path: str, experts: RoutedExperts, x_BSD: Array, choices_BSK: Array, gates_BSK: Array, *_: Any
    ) -> Array:
        """Runs every expert on every token, so that one that the samples seldom choose gets sound scales too."""
        x_BSD, up_squares_D = observe(x_BSD)

        def add_expert(y_BSD: Array, expert: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            index, up_DPF, down_FD = expert
            parts = list(jnp.einsum("bsd,dpf->pbsf", x_BSD, up_DPF))
            hidden_BSF, down_squares_F = observe(hidden_units(experts.activation, parts))
            gate_BS1 = jnp.where(choices_BSK == index, gates_BSK, 0).sum(axis=2, keepdims=True)
            return y_BSD + gate_BS1 * (hidden_BSF @ down_FD), (up_squares_D, down_squares_F)

        stacked_experts = (jnp.arange(experts.num_experts), experts.up[...], experts.down[...])
        y_BSD, stacked_squares = lax.scan(add_expert, jnp.zeros_like(x_BSD), stacked_experts)
        up_squares_ED, down_squares_EF = stacked_squares
        input_squares[f"{path}.up"] = up_squares_ED
        input_squares[f"{path}.down"] = down_squares_EF
        return y_BSD

    # Replace each layer that is to be quantized by a function that observes its inputs. The shared expert's gate is
    # not quantized.
    for path, module in list(nnx.iter_graph(block)):
        if isinstance(module, Projection | Linear | RoutedExperts) and path[-1] != "shared_gate":
            names = [str(part) for part in path]
            parent = functools.reduce(getattr, names[:-1], block)
            wrapper: Any = observed_experts if isinstance(module, RoutedExperts) else observed_linear
            vars(parent)[names[-1]] = functools.partial(wrapper, ".".join(names), module)

    shared = {name: _with_arrays(shared_modules[name], shared_arrays[name]) for name in block.shares}
    inputs = batch | {"loss_weights": batch["loss_mask"]}
    layout = Layout()
    context = Context(
        inputs,
        key=None,  # No dropout.
        mode="evaluate",
        layout=layout,
        kernels=Kernels(),
        prepared=block.prepare(inputs, layout),
        shared=shared,
    )
    output = block(carry, context)
    return output.carry, output.loss, input_squares


def _with_arrays(definition: AbstractModule, arrays: Arrays) -> Any:
    """Returns the callable module that holds these arrays, which are given by their paths."""
    return definition.filled([arrays[path] for path in definition.variables])
