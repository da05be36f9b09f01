"""The feed-forward block, plain or gated."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.kernels.remat import save_matmul_output
from mxla.layers.linear import ColumnLinear, RowLinear
from mxla.layers.residual import Residual
from mxla.runtime.blocks import Context
from mxla.sharding.layout import Layout


def _mirrored(activation: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The same function, differentiated as x + f(-x), which equals f(x) for SiLU and GELU.

    Otherwise XLA shares the sigmoid with the backward pass, and keeps it in memory as float32.
    """
    mirrored = jax.custom_jvp(lambda x: activation(x))
    mirrored.defjvp(lambda xs, ts: (activation(*xs), jax.jvp(lambda x: x + activation(-x), xs, ts)[1]))
    return mirrored


silu = _mirrored(jax.nn.silu)
_GELU = _mirrored(functools.partial(jax.nn.gelu, approximate=False))
_GELU_TANH = _mirrored(functools.partial(jax.nn.gelu, approximate=True))
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "swiglu": silu,
    "geglu": _GELU,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "geglu_tanh": _GELU_TANH,
    "quick_gelu": lambda x: silu(1.702 * x) / 1.702,
    "relu": jax.nn.relu,
    "squared_relu": lambda x: jnp.square(jax.nn.relu(x)),
}


class FeedForward(nnx.Module):
    def __init__(self, config: ModelConfig, hidden: int, output_std: float, rngs: nnx.Rngs) -> None:
        self.config = config
        # Gate and value share one matmul, so the sequence is gathered once.
        features, bias = (2, hidden) if config.gated else (hidden,), config.biased_mlp
        self.up = ColumnLinear(
            config.width, features, split=len(features) - 1, bias=bias, std=config.init_std, rngs=rngs
        )
        if config.gated:
            self.up.weight.set_metadata(fused=(1, range(1, 2)))
        self.down = RowLinear(hidden, config.width, bias=bias, std=output_std, rngs=rngs)

    def feed(self, x_BSD: Array, layout: Layout) -> Array:
        activation = ACTIVATIONS[self.config.activation]
        up = save_matmul_output(self.up(x_BSD, layout)).astype(jnp.float32)
        if self.config.gated:
            gate_BSF, value_BSF = jnp.unstack(up, axis=2)
            hidden_BSF = activation(gate_BSF) * value_BSF
        else:
            hidden_BSF = activation(up)
        return self.down(hidden_BSF.astype(x_BSD.dtype), layout)


class Mlp(Residual, FeedForward):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        Residual.__init__(self, config)
        FeedForward.__init__(self, config, config.hidden, self.output_std, rngs)

    def branch(self, x_BSD: Array, context: Context) -> Array:
        return self.feed(x_BSD, context.layout)
