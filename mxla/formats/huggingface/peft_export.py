"""Writes a run's LoRA adapters as a folder that PEFT loads onto the Hugging Face model which the run began from.

mxla has one adapter for a fused projection, such as QKV. Each of its parts gets the same A, and its own rows of B.
"""

import logging
from pathlib import Path

import numpy as np
import safetensors.numpy

from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import SavedModel
from mxla.config.equivalence import architecture_settings
from mxla.errors import InputError
from mxla.formats.exporting import atomic_directory, write_files
from mxla.formats.huggingface.architecture_table import HF_ARCHITECTURES
from mxla.formats.huggingface.export import tokenizer_files_of
from mxla.formats.huggingface.folder import ADAPTER
from mxla.formats.huggingface.peft_import import ADAPTER_WEIGHTS, PREFIX, Adapted
from mxla.formats.huggingface.pretrained import Pretrained
from mxla.formats.opening import open_model

_REMEDY = "Export the merged model, without --format peft."
_log = logging.getLogger(__name__)


def export(source: SavedModel, folder: Path, dtype: str | None = None, origin: str | None = None) -> None:
    """Writes the adapters in `dtype`, by default float32, with any trained embedding and the tokenizer.

    `origin` is the base, by default the run's `--from`. Raises `InputError` unless the base with those alone is the
    run's model.
    """
    config = source.config
    if not (isinstance(source, Checkpoint) and config.lora):
        raise InputError(f"{source.path} has no LoRA adapters: train with lora.rank, or leave out --format peft.")
    base = _base_of(source, origin or config.checkpoint.start_from)
    model = config.model
    family = base.export_metadata.family
    assert family is not None
    architecture = HF_ARCHITECTURES[family]
    arrays = source.arrays("weights")
    tensors = {}
    targets = []
    for name in (name for name in arrays if name.endswith(".adapter.a") and not name.startswith("mtp.")):
        projection = name.removesuffix(".adapter.a")
        transform, hf_names = architecture.transform_and_names(f"{projection}.weight", model)
        # B is laid out as a weight with `rank` inputs.
        ups = transform.split(np.asarray(arrays[f"{projection}.adapter.b"]), model)
        for hf_name, up in zip(hf_names, ups, strict=True):
            targets.append(module := hf_name.removesuffix(".weight"))
            tensors[f"{module}.lora_A.weight"] = np.asarray(arrays[name]).T
            tensors[f"{module}.lora_B.weight"] = up.T if family == "gpt2" else up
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
        "r": config.lora.rank,
        "lora_alpha": config.lora.scale * config.lora.rank,
        "target_modules": targets,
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
    if not origin:
        raise InputError("The run's last start had no --from: name its base with checkpoint.start_from=MODEL.")
    base = open_model(origin)
    if not isinstance(base, Pretrained) or isinstance(base, Adapted) or base.export_metadata.original:
        raise InputError(f"The run's base, {origin}, is no plain Hugging Face model. {_REMEDY}")
    ours, theirs = architecture_settings(config.model), architecture_settings(base.config.model)
    if changed := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
        raise InputError(f"The run has another model.{changed[0]} than its base, {base.name}. {_REMEDY}")
    arrays = source.arrays("weights")
    name = next(name for name in arrays if name.endswith(".adapter.a")).replace(".adapter.a", ".weight")
    if not np.array_equal(base.weights()[name].read().astype(arrays[name].dtype), arrays[name]):
        raise InputError(
            f"{base.name} has another {name} than the run: name its base with checkpoint.start_from=MODEL."
        )
    return base
