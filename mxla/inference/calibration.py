"""Post-training quantization: finds the scales, and the loss before and after.

It takes one block at a time through all the samples, so one device can quantize a model of any depth.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from mxla.formats.huggingface.compressed import LARGEST, Kind, Quantization, quantize_values
from mxla.kernels.moe.rows import hidden_units
from mxla.kernels.target import Kernels
from mxla.layers.linear import Linear, Projection
from mxla.layers.routed_experts import RoutedExperts
from mxla.models.decoder.architecture import decoder
from mxla.runtime.blocks import Arrays, Context
from mxla.runtime.stacked_modules import AbstractModule
from mxla.sharding.layout import Layout

# Multiples of the least scale that clips nothing. Within an octave, each gives FP8 another grid that is just as fine.
_TRIALS = {"int8": (1, 0.995, 0.99, 0.98, 0.97, 0.95, 0.92, 0.88), "fp8": tuple(2 ** (n / 16) for n in range(16))}
_TINY = 1e-20  # The scale of zeros.


class Calibrated(NamedTuple):
    quantization: Quantization
    before: float  # The held-out samples' mean loss.
    after: float


def calibrate(
    weights: Weights,
    model: ModelConfig,
    dtype: str,
    *,
    kind: Kind,
    spared: Sequence[str],
    samples: Sequence[Batch],
    held_out: Sequence[Batch],
    advance: Callable[[int], None],
) -> Calibrated:
    """Scales are numbers that `dtype` holds, since a loader may cast them to it. `spared` are ends of names."""
    architecture, template = decoder(model, Layout()), functools.cache(AbstractModule)
    tables = {name: template(build) for name, build, _ in architecture.shared}
    shared = {name: _read(weights, name, table) for name, table in tables.items()}
    blocks = [
        (block.name.format(block.indices[repeat]), template(block.build))
        for stretch in architecture.scan_groups
        for repeat in range(len(stretch[0].indices))
        for block in stretch
    ]
    run = jax.jit(functools.partial(_run, tables), static_argnums=(0, 1))
    found: dict[str, np.ndarray] = {}
    # The samples' carries, and the held-out ones' through the model as it is and as it becomes.
    carries: list[list[Arrays]] = [[{}] * len(batches) for batches in (samples, held_out, held_out)]

    def through(stream: int, block: AbstractModule, arrays: Arrays) -> Iterator[tuple[Array, Any]]:
        rounds = stream == 2 and kind == "fp8"
        for n, batch in enumerate(held_out if stream else samples):
            carries[stream][n], *others = run(block, rounds, arrays, shared, carries[stream][n], batch)
            yield jax.device_get(tuple(others))

    for name, block in blocks:
        arrays, last = _read(weights, name, block), name == blocks[-1][0]
        seen = [] if last else [squares for _, squares in through(0, block, arrays)]
        before = sum(loss for loss, _ in through(1, block, arrays))
        for path in seen[0] if seen else ():
            if f"{name}.{path}".endswith(tuple(spared)):
                continue
            squares = np.mean([x[path] for x in seen], axis=0)
            if not np.isfinite(squares).all():
                raise InputError(f"The inputs of {name}.{path} are not finite: the model's weights are damaged.")
            found[f"{name}.{path}"] = scales = np.asarray(_scales(arrays[path], squares, kind, dtype))
            arrays[path] = _rounded(arrays[path], scales, kind)
        after = sum(loss for loss, _ in through(2, block, arrays))
        advance(1)
    tokens = sum(batch["loss_mask"].sum() for batch in held_out)
    return Calibrated(Quantization(kind, found), float(before / tokens), float(after / tokens))


def _read(weights: Weights, name: str, template: AbstractModule) -> Arrays:
    def read(path: str, rows: int) -> Array:
        x = jnp.asarray(weights[f"{name}.{path}"].read(), jnp.float32)
        return jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1)) if rows > len(x) else x

    return {path: read(path, variable.shape[0]) for path, variable in template.variables.items()}


def _rounded(x: Array, scale: Any, kind: Kind) -> Array:
    return quantize_values(x, scale, kind).astype(x.dtype) * scale


@functools.partial(jax.jit, static_argnums=(2, 3))
def _scales(weight: Array, squares_D: Array, kind: Kind, dtype: str) -> Array:
    """Each output's, for the least error on uncorrelated inputs of these squares. A stack of experts has theirs."""
    if squares_D.ndim > 1:
        return lax.map(lambda expert: _scales(*expert, kind, dtype), (weight, squares_D))
    info, least = jnp.finfo(dtype), jnp.abs(weight).max(axis=0) / LARGEST[kind]
    trials = jnp.maximum(jnp.tensordot(jnp.array(_TRIALS[kind]), least, 0), max(float(info.tiny), _TINY))
    trials = lax.reduce_precision(trials, info.nexp, info.nmant)
    errors = lax.map(lambda scale: jnp.tensordot(squares_D, (_rounded(weight, scale, kind) - weight) ** 2, 1), trials)
    return jnp.take_along_axis(trials, errors.argmin(axis=0)[None], axis=0)


def _run(
    tables: Mapping[str, AbstractModule],
    template: AbstractModule,
    rounds: bool,
    arrays: Arrays,
    shared: Mapping[str, Arrays],
    carry: Arrays,
    batch: Arrays,
) -> tuple[Arrays, Array, Arrays]:
    """The block's carry and summed loss, and the squares of each matrix's inputs, which `rounds` takes to FP8."""
    block, seen = template.filled([arrays[path] for path in template.variables]), {}

    def tap(x_BSD: Array) -> tuple[Array, Array]:
        scale_BS1 = jnp.maximum(jnp.abs(x_BSD).max(axis=2, keepdims=True) / LARGEST["fp8"], _TINY)
        squares_D = jnp.where(batch["padding"][..., None], 0, x_BSD**2).sum(axis=(0, 1))
        return _rounded(x_BSD, scale_BS1, "fp8") if rounds else x_BSD, squares_D

    def linear(path: str, inner: Callable[..., Array], x_BSD: Array, *others: Any) -> Array:
        x_BSD, seen[f"{path}.weight"] = tap(x_BSD)
        return inner(x_BSD, *others)

    def experts(path: str, inner: RoutedExperts, x_BSD: Array, choices_BSK: Array, gates_BSK: Array, *_: Any) -> Array:
        """Every expert takes every token, so that one that the samples seldom choose gets sound scales too."""
        x_BSD, first_D = tap(x_BSD)

        def add(y_BSD: Array, expert: tuple) -> tuple[Array, tuple[Array, Array]]:
            number, up_DPF, down_FD = expert
            parts = list(jnp.einsum("bsd,dpf->pbsf", x_BSD, up_DPF))
            hidden_BSF, second_F = tap(hidden_units(inner.activation, parts))
            gate_BS1 = jnp.where(choices_BSK == number, gates_BSK, 0).sum(axis=2, keepdims=True)
            return y_BSD + gate_BS1 * (hidden_BSF @ down_FD), (first_D, second_F)

        each = jnp.arange(inner.num_experts), inner.up[...], inner.down[...]
        y_BSD, found = lax.scan(add, jnp.zeros_like(x_BSD), each)
        seen[f"{path}.up"], seen[f"{path}.down"] = found
        return y_BSD

    for path, node in list(nnx.iter_graph(block)):
        if isinstance(node, Projection | Linear | RoutedExperts) and path[-1] != "shared_gate":
            *outer, name = names = list(map(str, path))
            tapped: Any = experts if isinstance(node, RoutedExperts) else linear
            vars(functools.reduce(getattr, outer, block))[name] = functools.partial(tapped, ".".join(names), node)
    modules = {
        name: tables[name].filled([shared[name][path] for path in tables[name].variables]) for name in block.shares
    }
    inputs, layout = batch | {"loss_weights": batch["loss_mask"]}, Layout()
    output = block(
        carry,
        Context(inputs, None, "evaluate", layout, Kernels(), prepared=block.prepare(inputs, layout), shared=modules),
    )
    return output.carry, output.loss, seen
