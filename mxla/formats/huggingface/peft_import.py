"""Opens a folder with a LoRA adapter of PEFT's as a model: its base, with the adapter merged in."""

import functools
import json
import math
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from mxla.checkpoint.source import Weight, Weights
from mxla.config.blocks.mlp import MlpSpec
from mxla.config.model import ModelConfig
from mxla.data.tokenizers.loading import has_tokenizer
from mxla.errors import InputError
from mxla.formats.huggingface.folder import ADAPTER, read_json
from mxla.formats.huggingface.pretrained import Pretrained
from mxla.formats.huggingface.tensors import Tensor, tensors_in, with_separate_experts
from mxla.formats.huggingface.weight_transforms import InterleavedGateAndValue

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # Before transformers' name of each tensor.
# The fields with which an adapter is no plain sum of the base's weight and a product.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "lora_bias"),
    *("layer_replication", "trainable_token_indices"),
)
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")  # The others change the base's weights too.
_FACTOR = re.compile(r"(.*)\.lora_[AB]\.weight")
# Where PEFT saves embeddings, it adds these to the module's own weight: a copy of it, and what it was before training.
_REPEATED = re.compile(r"\.(modules_to_save|original_module)\.")
# transformers 5 holds all of a layer's experts in two parameters, whatever the files have. PEFT adapts those, and the
# router's, by wrapping their module once for each. The inner of two wrappers is named `base_layer`.
_MOE_MODULE = re.compile(r"(.*\.layers\.(\d+)\.(?:mlp|mixer)\.(experts|gate|router))(\.base_layer)?")
_REMEDY = "Merge it into its base with PEFT's merge_and_unload, and give the folder that you save that in."


def adapter_fields(folder: Path) -> dict[str, Any]:
    """Reads and checks the adapter's config."""
    fields = read_json(folder / ADAPTER)
    refused = [name for name in _UNSUPPORTED if fields.get(name)]
    refused += ["peft_type"] * (fields.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (fields.get("init_lora_weights") not in _PLAIN_INITS)
    if refused:
        raise InputError(f"{folder / ADAPTER} has {refused[0]}={str(fields.get(refused[0]))[:60]}. {_REMEDY}")
    if not (isinstance(base := fields.get("base_model_name_or_path"), str) and base):
        raise InputError(f"{folder} holds only a PEFT adapter: name its base in base_model_name_or_path of {ADAPTER}.")
    alphas = fields.get("alpha_pattern") or {}
    if not (
        isinstance(alphas, dict) and all(type(x) in (int, float) for x in [fields.get("lora_alpha"), *alphas.values()])
    ):
        raise InputError(f"{folder / ADAPTER} needs numbers in lora_alpha and alpha_pattern.")
    parameters = fields.get("target_parameters") or []
    if not (
        isinstance(parameters, list) and all(isinstance(x, str) for x in [*parameters, fields.get("revision") or ""])
    ):
        raise InputError(f"{folder / ADAPTER} needs a list of names in target_parameters, and a name in revision.")
    return fields


def expert_up_parameter(model: ModelConfig) -> str:
    """Returns transformers' name for the parameter that holds the first projection of all of a layer's experts."""
    return "gate_up_proj" if MlpSpec.of(model).gated else "up_proj"


class Adapted(Pretrained):
    """The model `base`, with the adapter `name`, whose config is `fields`. Any tokenizer in its `folder` is used.

    An adapter may resize the vocabulary, and may train a tied head apart from the embedding. `config` says so, unless
    the base was opened with `config_only`.
    """

    def __init__(self, base: Pretrained, name: str, folder: Path, fields: dict[str, Any]) -> None:
        vars(self).update(vars(base))
        vars(self).pop("_tensors", None)
        self._base = base
        self._adapter_fields = fields
        self.name, self.path = name, folder
        if has_tokenizer(folder):
            self._tokenizer_folder = folder
            self.config = self.config.override({"data.tokenizer": folder})
        if not (self._config_only or self.config.model.masked):
            self.config = self.config.override({"model": self._vocabulary_settings()})

    @functools.cached_property
    def _tables(self) -> list[str]:
        """The names of the embedding's tensor and of the head's."""
        names = "embedding.tokens.weight", "head.tokens.weight"
        return [self._architecture.transform_and_names(name, self.config.model)[1][0] for name in names]

    def _vocabulary_settings(self) -> dict[str, Any]:
        embedding, head = map(self._tensors.get, self._tables)
        if not (embedding and head):  # `weights` says what is missing.
            return {}
        is_tied = self.config.model.tied_head and (embedding is head or np.array_equal(embedding.read(), head.read()))
        return {"vocab_size": embedding.shape[0], "tied_head": is_tied}

    @property
    def fingerprint(self) -> int:
        weights = zlib.crc32((self.path / ADAPTER_WEIGHTS).read_bytes(), self._base.fingerprint)
        return zlib.crc32(json.dumps(self._adapter_fields, sort_keys=True).encode(), weights)

    @functools.cached_property
    def _saved(self) -> dict[str, Tensor]:
        """The adapter's tensors, by their names in the transformers model."""
        if not (self.path / ADAPTER_WEIGHTS).exists():
            raise InputError(f"{self.name} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) are never loaded.")
        saved = {tensor.name.removeprefix(PREFIX): tensor for tensor in tensors_in(self.path / ADAPTER_WEIGHTS)}
        return {
            name: tensor
            for name, tensor in saved.items()
            if not (_REPEATED.search(name) and _REPEATED.sub(".", name) in saved)
        }

    @functools.cached_property
    def _factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """A and B of each adapted module."""
        factors = {}
        for module in sorted({match[1] for match in map(_FACTOR.fullmatch, self._saved) if match}):
            down, up = (self._saved.get(f"{module}.lora_{part}.weight") for part in "AB")
            if not (down and up):
                raise InputError(f"{self.name} has only one of lora_A and lora_B for {module}.")
            factors[module] = down, up
        return factors

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """The base's tensors with all changes but those to fused experts and routers, which `weights` adds."""
        tensors = dict(self._base._tensors)
        if any(".experts.0." in module for module in self._factors):
            tensors = with_separate_experts(tensors)
        tied = self._architecture.tied_copies(self._base.config.model)
        for copy, original in tied.items():  # PEFT changes each alone.
            if either := tensors.get(original) or tensors.get(copy):
                tensors[copy] = tensors[original] = either

        def key_of(name: str) -> str:
            key = self._canonical_name(name.replace(".base_layer.", "."))
            if key and key not in tensors:  # transformers 5 renames Mixtral's module as it loads it.
                key = key.replace(".mlp.gate.", ".block_sparse_moe.gate.")
            if key not in tensors:
                raise InputError(f"{self.name} changes {name}, which is no text weight of {self._base.name}. {_REMEDY}")
            return key

        for name, tensor in self._saved.items():  # Weights that were trained in full, such as `modules_to_save`.
            if not _FACTOR.fullmatch(name):
                key = key_of(name)
                shape = tensors[key].shape
                tensors[key] = self._fitting(tensor, tensor.shape[:1] + shape[1:] if key in self._tables else shape)
        for module, (down, up) in self._factors.items():
            if not _MOE_MODULE.fullmatch(module):
                key = key_of(f"{module}.weight")
                tensors[key] = self._merged(tensors[key], down, up, module)
        return tensors

    def weights(self) -> Weights:
        weights = dict(super().weights())
        for module, (down, up) in self._factors.items():
            if not (match := _MOE_MODULE.fullmatch(module)):
                continue
            wrapped, layer, kind, _ = match.groups()
            if kind == "experts":
                target = self._expert_parameter(module, wrapped)
                name = f"layers.{layer}.moe.experts.{'down' if target.endswith('.down_proj') else 'up'}"
            else:  # Under transformers 4, a router was a linear layer.
                target = self._target(wrapped)
                name = f"layers.{layer}.moe.router"
            if name not in weights:
                raise InputError(f"{self.name} changes {wrapped}, which {self._base.name} lacks. {_REMEDY}")
            weights[name] = self._merged_moe(weights[name], down, up, target)
        return weights

    def _is_targeted(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{name}") for name in self._adapter_fields.get("target_parameters") or [])

    def _target(self, module: str) -> str:
        """Returns the name by which the adapter's config knows a linear layer: the module's, or its parameter's."""
        return f"{module}.weight" if self._is_targeted(f"{module}.weight") else module

    def _expert_parameter(self, module: str, wrapped: str) -> str:
        """Returns the name of the parameter of the experts `wrapped` that the wrapper `module` adapts."""
        parameters = [f"{wrapped}.{name}" for name in (expert_up_parameter(self.config.model), "down_proj")]
        targeted = list(filter(self._is_targeted, parameters))
        wrappers = [name for name in (f"{wrapped}.base_layer", wrapped) if name in self._factors]
        if len(targeted) != len(wrappers):
            raise InputError(f"The tensors of {wrapped} in {self.name} do not fit its target_parameters. {_REMEDY}")
        return targeted[wrappers.index(module)]

    def _scale(self, rank: int, name: str) -> float:
        """Returns the factor of the update of the module or parameter of this name."""
        fields = self._adapter_fields
        alphas = (
            alpha
            for pattern, alpha in (fields.get("alpha_pattern") or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", name)
        )
        return next(alphas, fields["lora_alpha"]) / (math.sqrt(rank) if fields.get("use_rslora") else rank)

    def _merged_moe(self, base: Weight, down: Tensor, up: Tensor, parameter: str) -> Weight:
        """Returns a router's or the experts' weight with the adapter's update, to be read as float32."""
        is_router = len(base.shape) == 2
        experts, inputs, *outputs = (1, *base.shape) if is_router else base.shape
        rank = max(down.shape[0] // experts, 1)
        self._fitting(down, (experts * rank, inputs))
        self._fitting(up, (math.prod(outputs), rank * experts))
        scale = self._scale(rank, parameter)

        def read() -> np.ndarray:
            a_EDR = down.read().astype(np.float32).reshape(experts, rank, inputs).swapaxes(1, 2)
            b_ERF = up.read().astype(np.float32).reshape(-1, rank, experts).T
            if self._fields["model_type"] == "gpt_oss" and len(outputs) == 2:
                b_ERF = InterleavedGateAndValue().join([b_ERF], self.config.model).reshape(b_ERF.shape)
            return base.read().astype(np.float32) + (scale * a_EDR @ b_ERF).reshape(base.shape)

        return Weight(base.shape, read)

    def _merged(self, base: Tensor, down: Tensor, up: Tensor, module: str) -> Tensor:
        """Returns the base's tensor with the adapter's update, to be read as float32."""
        is_transposed = self._fields["model_type"] == "gpt2" and module != "lm_head"  # It has `Conv1D` layers.
        outputs, inputs = base.shape[::-1] if is_transposed else base.shape
        rank = down.shape[0]
        self._fitting(down, (rank, inputs))
        self._fitting(up, (outputs, rank))
        scale = self._scale(rank, self._target(module))

        def read() -> np.ndarray:
            update = scale * up.read().astype(np.float32) @ down.read().astype(np.float32)
            return base.read().astype(np.float32) + (update.T if is_transposed else update)

        return base._replace(read=read)

    def _fitting(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape != shape:
            raise InputError(
                f"{self.name} holds {tensor.name} with the shape {tensor.shape}, but {self._base.name} needs {shape}. "
                f"Check base_model_name_or_path. {_REMEDY}"
            )
        return tensor
