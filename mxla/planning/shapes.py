"""A model's weights by arithmetic alone, so that a plan need not build it."""

import collections
import functools
import math
from typing import NamedTuple

from mxla.config.model import ModelConfig
from mxla.models.flops import flops_by_layer, mixing_flops
from mxla.runtime.periods import periods


class WeightShape(NamedTuple):
    shape: tuple[int, ...]
    split: int | None = None  # The dimension that tensor parallelism cuts.
    expert: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Shapes:
    """A block's kind is its letter in a pattern, `V` for a vocabulary's table or `J` for a depth's join."""

    def __init__(self, model: ModelConfig, length: int) -> None:
        self.model, self.length = model, length
        self.layers = model.layer_blocks
        self.periods = {"".join(self.layers[run[0]] for run in runs) for runs in periods(self.layers, 32)}
        self.further = ("J" + self.layers[-1]) * model.mtp_layers
        self.counts = collections.Counter("".join(self.layers) + self.further + "V" * (2 - model.tied_head))
        self.matrices = {kind: self._matrices(kind) for kind in self.counts}
        self.mixing, self.costs = mixing_flops(model, length), flops_by_layer(model, length)

    def _matrices(self, kind: str) -> list[WeightShape]:
        model, moe, latent = self.model, self.model.moe, self.model.latent
        width, heads, parts = model.width, model.heads, 1 + model.gated

        def feed_forward(hidden: int) -> list[WeightShape]:
            return [WeightShape((width, parts, hidden), 2), WeightShape((hidden, width), 0)]

        if kind in "VJ-":
            others = {"V": [WeightShape((model.vocabulary, width), 0)], "J": [WeightShape((2 * width, width))]}
            return others.get(kind) or feed_forward(model.hidden)
        if kind == "M":
            mamba, heads = model.mamba, model.mamba.head_count(width)
            features = (2 * mamba.head_size + 1) * heads // mamba.groups + 2 * mamba.state
            return [WeightShape((width, mamba.groups, features), 1), WeightShape((heads * mamba.head_size, width), 0)]
        if kind == "E" and moe:
            routed = [
                WeightShape((moe.experts, *x.shape), (x.split or 0) + 1, True) for x in feed_forward(model.expert_width)
            ]
            shared = feed_forward(moe.shared_width) if moe.shared_width else []
            return [*routed, *shared, WeightShape((width, moe.experts))]
        out = WeightShape((heads * model.value_size, width), 0)
        if latent is None:
            return [WeightShape((width, model.groups, heads // model.groups + 2, model.key_size), 1), out]
        return [
            WeightShape((latent.q_rank or width, heads, model.key_size), 1),
            WeightShape((latent.kv_rank, heads, model.nope_dim + model.value_size), 1),
            *(WeightShape((width, rank)) for rank in (latent.q_rank, latent.kv_rank + latent.rotary_size) if rank),
            out,
        ]

    def _vectors(self, kind: str) -> int:
        """Norms, biases and the like."""
        model, moe, latent, mamba, width = (
            self.model,
            self.model.moe,
            self.model.latent,
            self.model.mamba,
            self.model.width,
        )
        norm = 1 + (model.norm == "layer")
        outputs = [(x.size // x.shape[x.expert]) for x in self.matrices[kind]]
        if kind == "*":
            normed = latent.kv_rank + (latent.q_rank or 0) if latent else 2 * model.key_size
            own = model.qk_norm * norm * normed + (model.bias or model.qkv_bias) * outputs[0] + model.bias * width
        elif kind == "M":
            heads = mamba.head_count(width)
            convolved = heads * mamba.head_size + 2 * mamba.groups * mamba.state
            own = convolved * (mamba.conv_width + mamba.conv_bias) + heads * (3 + mamba.head_size)
            own += model.biased_mamba * sum(outputs)
        elif kind == "E" and moe:
            own = model.biased_mlp * sum(outputs[:-1]) + moe.shared_gate * width
        else:
            own = {"-": model.biased_mlp * sum(outputs), "J": 2 * norm * width, "V": -norm * width}[kind]
        return norm * width + own

    def size(self, kinds: str) -> int:
        return sum(sum(x.size for x in self.matrices[kind]) + self._vectors(kind) for kind in kinds)

    @functools.cached_property
    def parameters(self) -> int:
        """Without multi-token prediction's, as a published model's count is."""
        model = self.model
        ends = (1 + (model.norm == "layer") + (model.max_positions or 0)) * model.width
        ends += model.head_bias * model.vocabulary
        if bert := model.bert:
            ends += (bert.token_types + model.width + 2 + (model.norm == "layer")) * model.width
            ends += bert.sentence_order * (model.width + 1) * (model.width + 2)
        return self.size("".join(self.layers) + "V" * self.counts["V"]) + ends

    @property
    def active_parameters(self) -> int:
        """All but the experts that a token does not visit."""
        if not (moe := self.model.moe):
            return self.parameters
        routed = sum(x.size + self.model.biased_mlp * x.size // x.shape[1] for x in self.matrices["E"] if x.expert)
        return self.parameters - "".join(self.layers).count("E") * routed // moe.experts * (moe.experts - moe.top_k)
