"""The dense MLP block, plain or gated, and the table of activation functions.

`FeedForward` corresponds to Megatron's `MLP`, with `up` as `linear_fc1` and `down` as `linear_fc2`. `Mlp` adds the
input norm and the residual sum. A spec holds a module's sizes and settings. The spec also states the shapes of the
weights that are built here, so change both together. In array names, B is batch, S sequence, D the model's width and F
the MLP's hidden size.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.blocks.mlp import FeedForwardSpec, MlpSpec
from mxla.kernels.remat import save_matmul_output
from mxla.layers.linear import ColumnLinear, RowLinear
from mxla.layers.residual import Residual
from mxla.runtime.blocks import Context
from mxla.sharding.layout import Layout


def _mirrored(activation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Returns the activation f, differentiated as x + f(-x), which equals f(x) for SiLU and GELU.

    With the ordinary derivative, XLA shares the sigmoid between both passes and keeps it in memory as float32.
    """

    def jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value = activation(*primals)
        _, tangent = jax.jvp(lambda x: x + activation(-x), primals, tangents)
        return value, tangent

    mirrored = jax.custom_jvp(lambda x: activation(x))
    mirrored.defjvp(jvp)
    return mirrored


silu = _mirrored(jax.nn.silu)
_GELU = _mirrored(functools.partial(jax.nn.gelu, approximate=False))
_GELU_TANH = _mirrored(functools.partial(jax.nn.gelu, approximate=True))
# By the value of `model.activation`, whose choices are in `config/model.py`. A name with "glu" in it makes the MLP
# gated, and the function is then applied to the gate. Routed experts have tables of their own, in `kernels/moe`.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "swiglu": silu,
    "geglu": _GELU,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "geglu_tanh": _GELU_TANH,
    "quick_gelu": lambda x: silu(1.702 * x) / 1.702,  # CLIP's x * sigmoid(1.702 * x).
    "relu": jax.nn.relu,
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
}


class FeedForward(nnx.Module):
    """The two projections of an MLP with the hidden size `ffn_dim`, without a norm or a residual sum."""

    def __init__(self, spec: FeedForwardSpec, ffn_dim: int, rngs: nnx.Rngs) -> None:
        self.activation = spec.activation
        self.gated = spec.gated
        # Gate and value share one matmul, so the sequence is gathered once.
        features = spec.up_features(ffn_dim)  # (2, F) if gated, and otherwise (F,). Tensor parallelism splits F.
        self.up = ColumnLinear(
            spec.width, features, split=len(features) - 1, bias=spec.bias, std=spec.init_std, rngs=rngs
        )
        if spec.gated:
            # Tells the Muon optimizer that this is two matrices. `fused` is a dimension, and the indices that cut it.
            self.up.weight.set_metadata(fused=(1, range(1, 2)))
        self.down = RowLinear(ffn_dim, spec.width, bias=spec.bias, std=spec.output_std, rngs=rngs)

    def feed(self, x_BSD: Array, layout: Layout) -> Array:
        """Applies the MLP to this device's tokens, tensor-parallel collectives included. The activation is float32."""
        activation = ACTIVATIONS[self.activation]
        # `save_matmul_output` only marks the value, so that activation recomputation can keep it.
        up = save_matmul_output(self.up(x_BSD, layout)).astype(jnp.float32)
        if self.gated:
            gate_BSF, value_BSF = jnp.unstack(up, axis=2)
            hidden_BSF = activation(gate_BSF) * value_BSF
        else:
            hidden_BSF = activation(up)
        return self.down(hidden_BSF.astype(x_BSD.dtype), layout)


class Mlp(Residual, FeedForward):
    """The dense MLP block. It inherits its projections, so that checkpoints name them `mlp.up` and `mlp.down`."""

    def __init__(self, spec: MlpSpec, rngs: nnx.Rngs) -> None:
        Residual.__init__(self, spec)
        FeedForward.__init__(self, spec, spec.ffn_dim, rngs)

    def branch(self, x_BSD: Array, context: Context) -> Array:
        """Returns what `Residual` adds to the residual stream, given the stream after the input norm."""
        return self.feed(x_BSD, context.layout)
