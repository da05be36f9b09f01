"""Opens a folder with a LoRA adapter of PEFT's as a model: its base, with the adapter merged in."""

import functools
import json
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from mxla.data.tokenizers.loading import has_tokenizer
from mxla.errors import InputError
from mxla.formats.huggingface.folder import ADAPTER, read_json
from mxla.formats.huggingface.pretrained import Pretrained
from mxla.formats.huggingface.tensors import Tensor, tensors_in

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # Before transformers' name of each tensor.
# The fields with which an adapter is no plain sum of the base's weight and a product.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "lora_bias"),
    *("layer_replication", "target_parameters", "trainable_token_indices"),
)
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")  # The others change the base's weights too.
_REMEDY = "Merge it into its base with PEFT's merge_and_unload, and give the folder that you save that in."


def adapter_fields(folder: Path) -> dict[str, Any]:
    """Reads and checks the adapter's config."""
    fields = read_json(folder / ADAPTER)
    refused = [name for name in _UNSUPPORTED if fields.get(name)]
    refused += ["peft_type"] * (fields.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (fields.get("init_lora_weights") not in _PLAIN_INITS)
    refused += ["revision"] * (fields.get("revision") not in (None, "main"))
    if refused:
        raise InputError(f"{folder / ADAPTER} has {refused[0]}={str(fields.get(refused[0]))[:60]}. {_REMEDY}")
    if not (isinstance(base := fields.get("base_model_name_or_path"), str) and base):
        raise InputError(f"{folder} holds only a PEFT adapter: name its base in base_model_name_or_path of {ADAPTER}.")
    alphas = fields.get("alpha_pattern") or {}
    if not (
        isinstance(alphas, dict) and all(type(x) in (int, float) for x in [fields.get("lora_alpha"), *alphas.values()])
    ):
        raise InputError(f"{folder / ADAPTER} needs numbers in lora_alpha and alpha_pattern.")
    return fields


class Adapted(Pretrained):
    """The model `base`, with the adapter in `folder` whose config is `fields`. Any tokenizer there is used."""

    def __init__(self, base: Pretrained, folder: Path, fields: dict[str, Any]) -> None:
        vars(self).update(vars(base))
        vars(self).pop("_tensors", None)
        self._base = base
        self._adapter_fields = fields
        self.name, self.path = str(folder), folder
        if has_tokenizer(folder):
            self._tokenizer_folder = folder
            self.config = self.config.override({"data.tokenizer": folder})

    @property
    def fingerprint(self) -> int:
        weights = zlib.crc32((self.path / ADAPTER_WEIGHTS).read_bytes(), self._base.fingerprint)
        return zlib.crc32(json.dumps(self._adapter_fields, sort_keys=True).encode(), weights)

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        if not (self.path / ADAPTER_WEIGHTS).exists():
            raise InputError(f"{self.path} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) are never loaded.")
        saved = {tensor.name.removeprefix(PREFIX): tensor for tensor in tensors_in(self.path / ADAPTER_WEIGHTS)}
        tensors = dict(self._base._tensors)
        tied = self._architecture.tied_copies(self.config.model)
        for copy, original in tied.items():  # PEFT changes each alone. `weights` refuses them if they then differ.
            if either := tensors.get(original) or tensors.get(copy):
                tensors[copy] = tensors[original] = either

        def key_of(name: str) -> str:
            key = self._canonical_name(name.replace(".base_layer.", "."))
            if key not in tensors:
                raise InputError(f"{self.path} changes {name}, which is no text weight of {self._base.name}. {_REMEDY}")
            return key

        for name, tensor in saved.items():  # Weights that were trained in full, such as `modules_to_save`.
            if not re.search(r"\.lora_[AB]\.weight$", name):
                tensors[key_of(name)] = self._fitting(tensor, tensors[key_of(name)].shape)
        for module in {name.rpartition(".lora_")[0] for name in saved if re.search(r"\.lora_[AB]\.weight$", name)}:
            down, up = (saved.get(f"{module}.lora_{part}.weight") for part in "AB")
            if not (down and up):
                raise InputError(f"{self.path} has only one of lora_A and lora_B for {module}.")
            key = key_of(f"{module}.weight")
            tensors[key] = self._merged(tensors[key], down, up, module)
        return tensors

    def _merged(self, base: Tensor, down: Tensor, up: Tensor, module: str) -> Tensor:
        """Returns the base's tensor with the adapter's update, to be read as float32."""
        fields = self._adapter_fields
        is_transposed = self._fields["model_type"] == "gpt2" and module != "lm_head"  # It has `Conv1D` layers.
        outputs, inputs = base.shape[::-1] if is_transposed else base.shape
        rank = down.shape[0]
        self._fitting(down, (rank, inputs))
        self._fitting(up, (outputs, rank))
        patterns = (fields.get("alpha_pattern") or {}).items()
        alpha = next(
            (x for pattern, x in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)), fields["lora_alpha"]
        )
        scale = alpha / (math.sqrt(rank) if fields.get("use_rslora") else rank)

        def read() -> np.ndarray:
            update = scale * up.read().astype(np.float32) @ down.read().astype(np.float32)
            return base.read().astype(np.float32) + (update.T if is_transposed else update)

        return base._replace(read=read)

    def _fitting(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape != shape:
            raise InputError(
                f"{self.path} holds {tensor.name} with the shape {tensor.shape}, but {self._base.name} needs {shape}. "
                f"Check base_model_name_or_path. {_REMEDY}"
            )
        return tensor
