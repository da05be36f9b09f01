"""Writes a run's LoRA adapters as a folder that PEFT loads onto the Hugging Face model which the run began from.

An adapter of a fused matrix, such as `qkv`, may span several of transformers' modules. Each then gets the same A, and
its own rows of B. A module that several adapters change gets them side by side, at the sum of their ranks.
In array names E is the experts, D the inputs, F the outputs and R the rank.
"""

import logging
from pathlib import Path

import numpy as np
import safetensors.numpy

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel, weight_shapes
from mxla.config.equivalence import architecture_settings
from mxla.config.model import ModelConfig
from mxla.errors import InputError
from mxla.formats.exporting import atomic_directory, write_files
from mxla.formats.huggingface.architecture_table import HF_ARCHITECTURES
from mxla.formats.huggingface.export import tokenizer_files_of
from mxla.formats.huggingface.folder import ADAPTER
from mxla.formats.huggingface.peft_import import ADAPTER_WEIGHTS, PREFIX, Adapted, expert_up_parameter
from mxla.formats.huggingface.pretrained import Pretrained
from mxla.formats.huggingface.weight_transforms import InterleavedGateAndValue
from mxla.formats.lora_base import LoraCheckpoint
from mxla.formats.opening import open_model, with_base
from mxla.layers.lora import SavedAdapter, saved_adapters

_REMEDY = "Export the merged model, without --format peft."
_log = logging.getLogger(__name__)


class _Adapters:
    """Collects the tensors and the targets of PEFT's adapter, for a model of the transformers class `family`."""

    def __init__(self, model: ModelConfig, family: str, rank: int) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.parameters: dict[str, None] = {}  # The names in `target_parameters`, as an ordered set.
        self.other_ranks: dict[str, int] = {}  # PEFT's `rank_pattern`.
        self._model = model
        self._family = family
        self._rank = rank
        self._adapted: list[str] = []
        self._others: set[str] = set()  # The last names of the modules that are not among `_adapted`.

    def add(self, weight: str, adapters: list[SavedAdapter]) -> None:
        """Takes in one weight with its adapters, if any. Experts' `up` must come before their `down`."""
        transform, hf_names = HF_ARCHITECTURES[self._family].transform_and_names(weight, self._model)
        modules = [name.removesuffix(".weight") for name in hf_names]
        if not adapters or ".experts." in weight:
            self._others.update(module.rpartition(".")[2] for module in modules)
            if adapters:
                self._add_experts(weight, modules[0], adapters)
            return
        factors: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {module: [] for module in modules}
        for adapter in adapters:
            a_DR, b = np.asarray(adapter.a), np.asarray(adapter.b)
            # B is laid out as a weight with `rank` inputs.
            ups = transform.split(adapter.padded(b), self._model)
            reached = transform.split(adapter.padded(np.ones(b.shape, bool)), self._model)
            for module, up, is_reached in zip(modules, ups, reached, strict=True):
                if is_reached.any():
                    factors[module].append((a_DR.T, up.T if self._family == "gpt2" else up))
        for module, pairs in factors.items():
            if not pairs:
                self._others.add(module.rpartition(".")[2])
                continue
            self._adapted.append(module)
            self.tensors[f"{module}.lora_A.weight"] = np.concatenate([a_RD for a_RD, _ in pairs])
            self.tensors[f"{module}.lora_B.weight"] = np.concatenate([b_FR for _, b_FR in pairs], axis=1)
            if len(pairs) > 1:
                self.other_ranks[module] = len(pairs) * self._rank

    def _add_experts(self, weight: str, saved_module: str, adapters: list[SavedAdapter]) -> None:
        """Adds the adapter of a parameter that holds all experts, as transformers 5 has them in memory."""
        module = saved_module.partition(".experts.")[0].replace(".block_sparse_moe", ".mlp") + ".experts"
        parameter = "experts." + ("down_proj" if weight.endswith(".down") else expert_up_parameter(self._model))
        a_EDR = np.concatenate([np.asarray(adapter.a) for adapter in adapters], axis=2)
        b = np.concatenate([adapter.padded(np.asarray(adapter.b)) for adapter in adapters], axis=1)
        if self._family == "gpt_oss" and b.ndim == 4:
            (b,) = InterleavedGateAndValue().split(b, self._model)
        experts, inputs, rank = a_EDR.shape
        factors = {
            "A": a_EDR.swapaxes(1, 2).reshape(-1, inputs),
            "B": b.reshape(experts, rank, -1).T.reshape(-1, rank * experts),
        }
        for part, factor in factors.items():
            # PEFT wraps the module once for each parameter, and the up projection's wrapper is the inner one.
            if (key := f"{module}.lora_{part}.weight") in self.tensors:
                self.tensors[f"{module}.base_layer.lora_{part}.weight"] = self.tensors[key]
            self.tensors[key] = factor
        self.parameters[parameter] = None
        if rank != self._rank:
            self.other_ranks[parameter] = rank

    def target_modules(self) -> list[str]:
        """Returns names such as `q_proj`, and whole paths where not every module of such a name has an adapter."""
        names = (module if (leaf := module.rpartition(".")[2]) in self._others else leaf for module in self._adapted)
        return sorted(set(names))


def export(source: SavedModel, folder: Path, dtype: str | None = None, origin: str | None = None) -> None:
    """Writes the adapters in `dtype`, by default float32, with any trained embedding and the tokenizer.

    `origin` is the base, by default the run's own. Raises `InputError` unless the base with those alone is the
    run's model.
    """
    config = source.config
    if not (isinstance(source, Checkpoint) and config.lora):
        raise InputError(f"{source.path} has no LoRA adapters: train with lora.rank, or leave out --format peft.")
    source = with_base(source, origin)
    base = _base_of(source, origin)
    model = config.model
    family = base.export_metadata.family
    assert family is not None
    architecture = HF_ARCHITECTURES[family]
    arrays = source.model_arrays("weights")
    adapters = _Adapters(model, family, config.lora.rank)
    for name in sorted(weight_shapes(model), key=lambda name: name.endswith("experts.down")):
        if not name.startswith("mtp."):  # transformers has no multi-token prediction.
            adapters.add(name, saved_adapters(arrays, name, model))
    tensors = adapters.tensors
    whole_modules = []
    if "embedding" in config.lora.unfrozen:
        tables = {name: name for name in arrays if name in ("embedding.tokens.weight", "embedding.positions")}
        tables["head.tokens.weight"] = "embedding.tokens.weight" if model.tied_head else "head.tokens.weight"
        for name, stored in tables.items():
            transform, (hf_name,) = architecture.transform_and_names(name, model)
            (tensors[hf_name],) = transform.split(np.asarray(arrays[stored]), model)
            whole_modules.append(hf_name.removesuffix(".weight"))

    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": config.lora.rank,
        "lora_alpha": config.lora.scale * config.lora.rank,
        "target_modules": adapters.target_modules(),
        "target_parameters": list(adapters.parameters) or None,
        "rank_pattern": adapters.other_ranks,
        "alpha_pattern": {name: config.lora.scale * rank for name, rank in adapters.other_ranks.items()},
        "modules_to_save": whole_modules or None,
        "fan_in_fan_out": family == "gpt2",
        "inference_mode": True,
    }
    files = tokenizer_files_of(source.tokenizer, config) if source.tokenizer else {}
    with atomic_directory(folder, last=ADAPTER) as draft:
        written = {PREFIX + name: np.asarray(x, dtype or "float32", order="C") for name, x in tensors.items()}
        write_files(
            draft, files | {ADAPTER_WEIGHTS: safetensors.numpy.save(written, {"format": "pt"}), ADAPTER: fields}
        )
    _log.info("wrote %s: adapters of rank %d for %s", folder, config.lora.rank, base.name)


def _base_of(source: Checkpoint, origin: str | None) -> Pretrained:
    """Opens the model that the run began from, and checks that an adapter can express all that the run has changed."""
    config = source.config
    assert config.lora is not None
    if others := set(config.lora.unfrozen) - {"embedding"}:
        raise InputError(f"The run has trained each {min(others)} too (lora.unfrozen). {_REMEDY}")
    if config.model.has_block("mamba") or config.model.family != "decoder":
        raise InputError(f"Adapters are written only for a decoder without Mamba layers. {_REMEDY}")
    origin = origin or config.checkpoint.start_from
    if isinstance(source, LoraCheckpoint):
        base = source.base
    elif origin:
        base = open_model(origin)
    else:
        raise InputError("The model does not record where its base is: name that with checkpoint.start_from=MODEL.")
    if not isinstance(base, Pretrained) or isinstance(base, Adapted) or base.export_metadata.original:
        raise InputError(f"The run's base, {base.path}, is no plain Hugging Face model. {_REMEDY}")
    ours, theirs = architecture_settings(config.model), architecture_settings(base.config.model)
    if changed := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise InputError(f"The run has another model.{changed[0]} than its base, {base.name}. {_REMEDY}")
    arrays = source.model_arrays("weights")
    name = next(name for name in base.weights() if saved_adapters(arrays, name, config.model))
    if not np.array_equal(base.weights()[name].read().astype(arrays[name].dtype), arrays[name]):
        raise InputError(
            f"{base.name} has another {name} than the run: name its base with checkpoint.start_from=MODEL."
        )
    return base
