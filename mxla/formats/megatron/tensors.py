"""Where Megatron keeps each of our weights, and in what shape."""

import re
from typing import NamedTuple

import numpy as np

from mxla.config.model import ModelConfig
from mxla.formats.huggingface.weight_transforms import ByGroup, Convolution

ROUTER_BIAS = "mlp.router.bias"  # In releases after 0.12, a model with biases has this one too.
_ATTENTION, _EXPERTS = "self_attention.linear_", "mlp.experts.experts.linear_"
_FUSED = "layer_norm_{}"  # Transformer Engine keeps a norm within the linear layer that follows it.
# By our module or weight: Transformer Engine's key, then those of other layers. `{}` is `weight` or `bias`.
_OF_THE_ENDS = {
    "embedding.tokens": ["embedding.word_embeddings.{}"],
    "embedding.positions": ["embedding.position_embeddings.weight"],
    "head.tokens": ["output_layer.{}"],
    "head.norm": ["decoder.final_layernorm.{}", "decoder.final_norm.{}"],
}
_OF_A_DEPTH = {
    "input.token_norm": ["enorm.{}"],
    "input.hidden_norm": ["hnorm.{}"],
    "input.join": ["eh_proj.{}"],
    "head.norm": ["final_layernorm.{}"],
}
_OF_A_LAYER = {
    "attention.norm": [f"{_ATTENTION}qkv.{_FUSED}", "input_layernorm.{}"],
    "attention.qkv": [_ATTENTION + "qkv.{}"],
    "attention.out": [_ATTENTION + "proj.{}"],
    "attention.q_norm": ["self_attention.q_layernorm.{}", f"{_ATTENTION}q_up_proj.{_FUSED}"],
    "attention.k_norm": ["self_attention.k_layernorm.{}"],
    "attention.kv_norm": [f"{_ATTENTION}kv_up_proj.{_FUSED}", "self_attention.kv_layernorm.{}"],
    **{f"attention.{x}": [f"{_ATTENTION}{x}_proj.{{}}"] for x in ("q", "q_down", "q_up", "kv_down", "kv_up")},
    "mlp.norm": [f"mlp.linear_fc1.{_FUSED}", "pre_mlp_layernorm.{}"],
    "mlp.up": ["mlp.linear_fc1.{}"],
    "mlp.down": ["mlp.linear_fc2.{}"],
    "moe.norm": ["pre_mlp_layernorm.{}", f"mlp.linear_fc1.{_FUSED}"],
    "moe.router": ["mlp.router.weight"],
    "moe.router_bias": ["mlp.router.expert_bias"],
    "moe.experts.up": [_EXPERTS + "fc1.weight"],
    "moe.experts.up_bias": [_EXPERTS + "fc1.bias"],
    "moe.experts.down": [_EXPERTS + "fc2.weight"],
    "moe.experts.down_bias": [_EXPERTS + "fc2.bias"],
    "moe.shared.up": ["mlp.shared_experts.linear_fc1.{}"],
    "moe.shared.down": ["mlp.shared_experts.linear_fc2.{}"],
    "moe.shared_gate": ["mlp.shared_experts.gate_weight"],
    "mamba.norm": [f"mixer.in_proj.{_FUSED}", "norm.{}"],
    "mamba.up": ["mixer.in_proj.{}"],
    "mamba.conv": ["mixer.conv1d.weight"],
    "mamba.conv_bias": ["mixer.conv1d.bias"],
    "mamba.dt_bias": ["mixer.dt_bias"],
    "mamba.a_log": ["mixer.A_log"],
    "mamba.skip": ["mixer.D"],
    "mamba.gain": ["mixer.norm.weight"],
    "mamba.down": ["mixer.out_proj.{}"],
}
_PARTS = {"mamba.up": ("z", "x", "B", "C", "dt"), "mamba.conv": ("x", "B", "C"), "mamba.conv_bias": ("x", "B", "C")}


class Place(NamedTuple):
    keys: list[str]  # Those of its parts.
    layer: int | None  # If the tensors are stacks over layers.


class Tensor:
    """One of our weights."""

    def __init__(self, name: str, shape: tuple[int, ...], model: ModelConfig) -> None:
        self.shape, self._model = shape, model
        found = re.fullmatch(r"(?:(layers|mtp)\.(\d+)\.)?(.*?)(?:\.(weight|bias))?", name)
        assert found
        self._stack, self._number, self._module, self._leaf = found.groups()
        self._lead = int(self._module.startswith("moe.experts."))
        self._matrix = bool(self._stack) and len(shape) > 1 + self._lead and not name.endswith("bias")

    def places(self, *, stacked: bool) -> list[Place]:
        """The first is where an export puts it."""
        module, model = self._module, self._model
        if not self._stack:
            prefixes, keys = [""], _OF_THE_ENDS[module]
        elif self._stack == "layers":
            prefixes, keys = ["decoder.layers." + f"{self._number}." * (not stacked)], _OF_A_LAYER[module]
        else:
            inner = [""] if module in _OF_A_DEPTH else ["transformer_layer.", "mtp_model_layer."]
            prefixes, keys = [f"mtp.layers.{self._number}.{x}" for x in inner], (_OF_A_LAYER | _OF_A_DEPTH)[module]
        if (model.latent and module in ("attention.norm", "attention.q_norm")) or (model.hybrid and not self._stack):
            keys = keys[::-1]
        parts = [f".{part}" for part in _PARTS.get(module, ())] or [""]
        layer = int(self._number) if stacked and self._stack == "layers" else None
        return [Place([x + key.format(self._leaf) + part for part in parts], layer) for x in prefixes for key in keys]

    def split(self, ours: np.ndarray) -> list[np.ndarray]:
        """torch keeps a matrix's outputs first, and fuses them in our order."""
        if form := self._form():
            mamba = self._model.mamba
            heads = mamba.head_count(self._model.width)
            sizes = {"z": heads * mamba.head_size, "x": heads * mamba.head_size, "dt": heads}
            edges = np.cumsum([sizes.get(part, mamba.groups * mamba.state) for part in _PARTS[self._module]])
            return np.split(form.split(ours, self._model)[0], edges[:-1])
        if self._matrix:
            return [ours.reshape(*self.shape[: self._lead + 1], -1).swapaxes(-1, -2)]
        return [ours.reshape(*self.shape[: self._lead], -1) if self._stack else ours]

    def join(self, parts: list[np.ndarray]) -> np.ndarray:
        if form := self._form():
            return form.join([np.concatenate(parts)], self._model)
        return (parts[0].swapaxes(-1, -2) if self._matrix else parts[0]).reshape(self.shape)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the parts."""
        return [part.shape for part in self.split(np.empty(self.shape, []))]  # Elements of no bytes.

    def _form(self) -> ByGroup | None:
        return None if self._module not in _PARTS else ByGroup() if self._module == "mamba.up" else Convolution()
