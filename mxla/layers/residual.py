"""The frame of every block between the embedding and the head."""

from jax import Array

from mxla.config.model import ModelConfig
from mxla.kernels.remat import save_matmul_output
from mxla.layers.dropout import stream_dropout
from mxla.layers.norms import Norm
from mxla.runtime.blocks import Arrays, Block, Context, Output


class Residual(Block):
    """x + dropout(branch(norm(x))).

    With post-norm the first x is norm(x) too. Each norm then follows the sum of the block before, and the first one
    the embedding.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.norm = Norm(config.width, config)

    @property
    def output_scale(self) -> float:
        return len(self.config.blocks) ** -0.5 if self.config.scaled_init else 1

    @property
    def output_std(self) -> float:
        return self.config.init_std * self.output_scale

    def branch(self, x_BSD: Array, context: Context) -> Array:
        raise NotImplementedError

    def decode(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        """The branch and the new cache. A branch that mixes positions must replace this."""
        return self.branch(x_BSD, context), {}

    def added(self, carry: Arrays, y_BSD: Array, context: Context) -> Arrays:
        return carry | {
            "hidden": save_matmul_output(carry["hidden"] + stream_dropout(y_BSD, self.config.dropout, context))
        }

    def __call__(self, carry: Arrays, context: Context) -> Output:
        x_BSD = self.norm(carry["hidden"])
        if self.config.bert and self.config.bert.post_norm:
            carry = carry | {"hidden": x_BSD}
        y_BSD, cache = self.decode(x_BSD, context) if context.mode == "decode" else (self.branch(x_BSD, context), {})
        return Output(self.added(carry, y_BSD, context), cache=cache)
