"""Quantized weights in the compressed-tensors format."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from mxla.config.model import ModelConfig
from mxla.formats.huggingface.weight_transforms import Same

type Kind = Literal["fp8", "int8"]

LARGEST = {"fp8": 448, "int8": 127}


def codes(x: Any, scale: Any, kind: Kind) -> Any:
    """Of a NumPy or a JAX array."""
    x = (x / scale).clip(-LARGEST[kind], LARGEST[kind])
    return x.astype(jnp.float8_e4m3fn) if kind == "fp8" else x.round().astype(np.int8)


class Quantization(NamedTuple):
    kind: Kind
    # By our name of the weight, and of its shape but 1 for its inputs. A value is its code times its scale.
    scales: Mapping[str, np.ndarray]

    def tensors(
        self, name: str, array: np.ndarray, form: Same, theirs: Sequence[str], model: ModelConfig
    ) -> dict[str, np.ndarray]:
        """What stands for the tensors `theirs`."""
        scales, found = self.scales[name], dict[str, np.ndarray]()
        parts = form.split(codes(array.astype(np.float32), scales, self.kind), model)
        for tensor, part, scale in zip(theirs, parts, form.split(scales, model), strict=True):
            if self.kind == "fp8":
                own = {"": part}
            else:  # Four inputs to a word, from the lowest byte on, each 128 too high.
                raised = np.pad(part.view(np.uint8) ^ 128, [(0, 0), (0, -part.shape[1] % 4)])
                own = {"_packed": np.ascontiguousarray(raised).view("<i4"), "_shape": np.array(part.shape, np.int64)}
            found |= {tensor + suffix: x for suffix, x in (own | {"_scale": scale}).items()}
        return found

    def described(self, whole: Sequence[str]) -> dict[str, Any]:
        """The `quantization_config`. `whole` names the linear layers that are not quantized."""
        fp8, form = self.kind == "fp8", "float-quantized" if self.kind == "fp8" else "pack-quantized"
        numbers = {"num_bits": 8, "type": "float" if fp8 else "int", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "format": form,
            "weights": numbers | {"strategy": "channel", "dynamic": False},
            "input_activations": numbers | {"strategy": "token", "dynamic": True} if fp8 else None,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": form,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": list(whole),
        }
