"""The base class of every block in a layer: the input norm, dropout and the residual sum.

A block is one sublayer, such as attention or an MLP. It maps the *carry*, a dictionary whose `hidden` is the residual
stream, to the next carry. Its *spec* is its frozen settings. The `Context` holds all else that a call needs: the
microbatch, the mode, the random key, the parallel layout and any KV cache.

Array names end in their dimensions: B batch, S sequence and D the model's width. Between blocks, S is only this
device's part of the sequence.
"""

import functools
from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array

from mxla.config.blocks.spec import ResidualSpec
from mxla.kernels.remat import save_matmul_output
from mxla.layers.dropout import hidden_dropout
from mxla.layers.norms import Norm
from mxla.runtime.blocks import Arrays, Block, Context, Output


class Residual(Block):
    """Computes `x + dropout(branch(norm(x)))`. A subclass takes `(spec, rngs)` and defines `branch`.

    With `spec.post_norm` it computes `norm(x) + dropout(branch(norm(x)))`. That is BERT's post-norm: each norm acts on
    the sum of the block before it, and the first norm on the embedding. The spec may also leave the input norm out, ask
    for a norm on the branch's output, and scale that output.
    """

    def __init__(self, spec: ResidualSpec) -> None:
        self.spec = spec
        self.norm = Norm(spec.width, spec.norm) if spec.input_norm else None
        self.output_norm = Norm(spec.width, spec.norm) if spec.output_norm else None

    @classmethod
    def builder(cls, spec: Any) -> Callable[[nnx.Rngs], "Residual"]:
        """Returns a function that builds a block of this spec with fresh weights."""
        return functools.partial(cls, spec)

    def branch(self, x_BSD: Array, context: Context) -> Array:
        """Returns what the block adds to the residual stream, given the normalised stream."""
        raise NotImplementedError

    def decode(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        """Returns the branch's output and the updated cache. A block that mixes positions must override this."""
        return self.branch(x_BSD, context), {}

    def normalise(self, carry: Arrays, context: Context) -> tuple[Array, Arrays]:
        """Returns the branch's input, and the carry that `add_residual` must be given."""
        if self.norm is None:
            return carry["hidden"], carry
        x_BSD, residual_BSD = self.norm.with_residual(carry["hidden"], context.kernels)
        return x_BSD, carry | {"hidden": x_BSD if self.spec.post_norm else residual_BSD}

    def add_residual(self, carry: Arrays, y_BSD: Array, context: Context) -> Arrays:
        """Returns the carry with the branch's output added to its hidden states, after dropout."""
        if self.output_norm is not None:
            y_BSD = self.output_norm(save_matmul_output(y_BSD))
        if self.spec.residual_scale != 1:
            y_BSD *= self.spec.residual_scale
        y_BSD = hidden_dropout(y_BSD, self.spec.dropout, context)
        # As a matrix, the stream is the very array that the norm reads. Otherwise XLA copies it for cuBLAS to add into.
        width = y_BSD.shape[-1]
        hidden_BSD = (carry["hidden"].reshape(-1, width) + y_BSD.reshape(-1, width)).reshape(y_BSD.shape)
        # The mark lets activation recomputation keep the sum, which it would take a matmul to compute again.
        return carry | {"hidden": save_matmul_output(hidden_BSD)}

    def __call__(self, carry: Arrays, context: Context) -> Output:
        """Runs the block on the carry's `hidden`. In decoding, the output also holds the updated cache."""
        x_BSD, carry = self.normalise(carry, context)
        cache: Arrays = {}
        if context.mode == "decode":
            y_BSD, cache = self.decode(x_BSD, context)
        else:
            y_BSD = self.branch(x_BSD, context)
        return Output(self.add_residual(carry, y_BSD, context), cache=cache)
