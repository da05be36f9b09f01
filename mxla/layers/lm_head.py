"""The last block of a model, which turns the residual stream into logits or the cross-entropy loss."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from mxla.config.model import ModelConfig
from mxla.layers.embedding import VocabularyBlock, head_table
from mxla.layers.norms import Norm
from mxla.layers.vocabulary import padded_rows
from mxla.runtime.blocks import Arrays, Context, Output
from mxla.sharding.context import cp_all_gather, cp_shard
from mxla.sharding.layout import CONTEXT, TENSOR, Layout


class LmHead(VocabularyBlock):
    def __init__(self, config: ModelConfig, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(config, layout, head_table(config), rngs)
        self.norm = Norm(config.width, config)
        zeros_W = jnp.zeros(padded_rows(config.vocabulary, layout), jnp.float32)
        self.bias = nnx.Param(zeros_W, role="bias", tensor_dim=0, rows=config.vocabulary) if config.head_bias else None

    def features(self, x_BSD: Array) -> Array:
        """What the table multiplies, from the last norm's output."""
        return x_BSD if self.config.head_scale == 1 else x_BSD * self.config.head_scale

    def __call__(self, carry: Arrays, context: Context) -> Output:
        inputs, layout, table = context.inputs, context.layout, self.table(context)
        carry, bias_W = carry | {"hidden": self.norm(carry["hidden"])}, None if self.bias is None else self.bias[...]
        x_BSD = self.features(carry["hidden"])
        if context.mode in ("predict", "decode"):
            return Output(carry | {"logits": table.logits(x_BSD, layout, bias_W)})
        loss, losses_BS, right_BS = table.loss(x_BSD, inputs["labels"], inputs["loss_weights"], layout, bias_W)
        statistics = {"loss_sum": jnp.sum(losses_BS * cp_shard(inputs["loss_mask"], layout))}
        if context.mode == "grade":
            answers = _right_runs(cp_all_gather(right_BS, layout), inputs["loss_mask"] > 0)
            statistics["right_answers"] = jnp.where(layout.index(CONTEXT, TENSOR) == 0, answers, 0)
        return Output(carry, loss, statistics)


def _right_runs(right_BS: Array, live_BS: Array) -> Array:
    """How many runs of live targets have no wrong one."""
    places_S = jnp.arange(live_BS.shape[1])
    dead_BS, wrong_BS = (lax.cummax(jnp.where(x, places_S, -1), axis=1) for x in (~live_BS, ~right_BS))
    last_BS = live_BS & ~jnp.pad(live_BS[:, 1:], [(0, 0), (0, 1)])
    return (last_BS & (wrong_BS <= dead_BS)).sum(dtype=jnp.float32)
