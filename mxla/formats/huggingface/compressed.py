"""Writes FP8 and INT8 weights in the compressed-tensors format, with one scale for each output channel.

This is the format that vLLM and transformers load. The Hugging Face export uses it for `mxla export --quantize`, once
calibration has found the scales.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from mxla.config.model import ModelConfig
from mxla.formats.huggingface.weight_transforms import Transform

type QuantizedDtype = Literal["fp8", "int8"]

LARGEST = {"fp8": 448, "int8": 127}  # The largest magnitude that each type holds.


def quantize_values(values: Any, scale: Any, quantized_dtype: QuantizedDtype) -> Any:
    """Quantizes a NumPy or JAX array: divides it by `scale`, clips it and casts it to FP8 (E4M3) or INT8."""
    scaled = (values / scale).clip(-LARGEST[quantized_dtype], LARGEST[quantized_dtype])
    return scaled.astype(jnp.float8_e4m3fn) if quantized_dtype == "fp8" else scaled.round().astype(np.int8)


class Quantization(NamedTuple):
    """The type and the scales with which a model's weights are quantized."""

    quantized_dtype: QuantizedDtype
    # By mxla's name of the weight. A scale has the weight's shape, but with size 1 along the input axis.
    # A weight's value is its quantized value times its scale.
    scales: Mapping[str, np.ndarray]

    def tensors(
        self, name: str, array: np.ndarray, transform: Transform, hf_names: Sequence[str], model: ModelConfig
    ) -> dict[str, np.ndarray]:
        """Quantizes one weight, and returns the values and scales to save, by their names in the safetensors file.

        `name` and `array` are the weight as mxla holds it. `transform.split` cuts and transposes it into transformers'
        tensors, each of the shape [outputs, inputs], and `hf_names` has their names.
        """
        scales = self.scales[name]
        parts = transform.split(quantize_values(array.astype(np.float32), scales, self.quantized_dtype), model)
        tensors: dict[str, np.ndarray] = {}
        for hf_name, part, scale in zip(hf_names, parts, transform.split(scales, model), strict=True):
            if self.quantized_dtype == "fp8":
                tensors[hf_name] = part
            else:  # Four inputs are packed into an int32, from the lowest byte on, each with an offset of 128.
                unsigned = np.pad(part.view(np.uint8) ^ 128, [(0, 0), (0, -part.shape[1] % 4)])
                tensors[f"{hf_name}_packed"] = np.ascontiguousarray(unsigned).view("<i4")
                tensors[f"{hf_name}_shape"] = np.array(part.shape, np.int64)
            tensors[f"{hf_name}_scale"] = scale
        return tensors

    def config_field(self, unquantized: Sequence[str]) -> dict[str, Any]:
        """Returns config.json's `quantization_config`. `unquantized` names the layers that it ignores."""
        is_fp8 = self.quantized_dtype == "fp8"
        format_name = "float-quantized" if is_fp8 else "pack-quantized"
        # FP8 also has the serving engine quantize the activations, token by token. INT8 is for the weights only.
        number_format = {"num_bits": 8, "type": "float" if is_fp8 else "int", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "format": format_name,
            "weights": number_format | {"strategy": "channel", "dynamic": False},
            "input_activations": number_format | {"strategy": "token", "dynamic": True} if is_fp8 else None,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": format_name,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": list(unquantized),
        }
