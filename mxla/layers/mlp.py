"""The dense MLP block, plain or gated.

`FeedForward` corresponds to Megatron's `MLP`, with `up` as `linear_fc1` and `down` as `linear_fc2`. `Mlp` adds the
input norm and the residual sum. A spec holds a module's sizes and settings. The spec also states the shapes of the
weights that are built here, so change both together. In array names, B is batch, S sequence, D the model's width and F
the MLP's hidden size.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels.
"""

from flax import nnx
from jax import Array

from mxla.config.blocks.mlp import FeedForwardSpec, MlpSpec
from mxla.kernels.activations import activate
from mxla.kernels.fusions.mlp import activate_and_project
from mxla.kernels.remat import save_matmul_output
from mxla.layers.linear import ColumnLinear, RowLinear
from mxla.layers.residual import Residual
from mxla.runtime.blocks import Context
from mxla.sharding.layout import Layout


class FeedForward(nnx.Module):
    """The two projections of an MLP with the hidden size `ffn_dim`, without a norm or a residual sum."""

    def __init__(self, spec: FeedForwardSpec, ffn_dim: int, rngs: nnx.Rngs) -> None:
        self.activation = spec.activation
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
        # `save_matmul_output` only marks the value, so that activation recomputation can keep it.
        up = save_matmul_output(self.up(x_BSD, layout))
        return self.down(activate(self.activation, up), layout)


class Mlp(Residual, FeedForward):
    """The dense MLP block. It inherits its projections, so that checkpoints name them `mlp.up` and `mlp.down`."""

    def __init__(self, spec: MlpSpec, rngs: nnx.Rngs) -> None:
        Residual.__init__(self, spec)
        FeedForward.__init__(self, spec, spec.ffn_dim, rngs)

    def branch(self, x_BSD: Array, context: Context) -> Array:
        """Returns what `Residual` adds to the residual stream, given the stream after the input norm."""
        layout = context.layout
        kernels = context.kernels
        if kernels.mlp == "xla":  # Only this path has LoRA and FP8.
            return self.feed(x_BSD, layout)

        def multiply(up_TF: Array, _: Layout) -> Array:
            """Takes the place of the down projection's matmul, and applies the activation first."""
            down_FD = self.down.weight[...]
            return activate_and_project(up_TF, down_FD, self.activation, backend=kernels.mlp, target=kernels.target)

        up = save_matmul_output(self.up(x_BSD, layout))
        return self.down(up.reshape(*up.shape[:2], -1), layout, multiply)
