"""Writes a model as a Hugging Face folder: config.json, safetensors shards and the tokenizer's files.

An export first finds the transformers class that can express the model. That class's `HfArchitecture` then gives the
fields of config.json, and the names and layouts of the tensors. `source.export_metadata` holds what a model carries
along for its exports besides its weights: its dtype, maximum length, special token ids and generation settings. `mxla
export` and `mxla.Run` call `export`. It does the work of transformers' `save_pretrained`, without transformers.
"""

import functools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from mxla.checkpoint.source import SavedModel, Weight, Weights
from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.data.tokenizers.export import splits_as_qwen, tokenizer_files
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.exporting import atomic_directory, cast_weights, write_files
from mxla.formats.huggingface.architecture import MTP_COPY_NAMES, HfArchitecture
from mxla.formats.huggingface.architecture_table import HF_ARCHITECTURES
from mxla.formats.huggingface.compressed import Quantization
from mxla.formats.huggingface.configs import write_model
from mxla.formats.huggingface.folder import INDEX_FILE, SINGLE_FILE
from mxla.formats.huggingface.llava import write_llava
from mxla.formats.huggingface.matching import ArchitectureMatch, equivalent_weights, match_architecture
from mxla.formats.huggingface.original import Original
from mxla.models.table import model_family
from mxla.models.tokenization import with_special_tokens

SHARD_BYTES = 5 * 10**9
_log = logging.getLogger(__name__)


def export(
    source: SavedModel,
    folder: Path,
    dtype: str | None = None,
    tokenizer: Tokenizer | None = None,
    quantize: Callable[[Weights, ModelConfig, str, str], Quantization] | None = None,
) -> None:
    """Writes the model into `folder`, as the transformers class that computes the same function.

    The files appear only when all are whole, config.json last. `tokenizer` replaces the source's. `quantize` is called
    with the weights as they would otherwise be written, their model config, the `model_type` and the dtype. The
    `model_type` is the field of config.json that identifies the class, such as "llama". It returns the scales with
    which the weights are then quantized.

    `dtype` defaults to the source's. Raises `InputError` unless `folder` is missing or empty and some class can express
    the model. Multi-token prediction layers are left out if that class has none. A model that was read out of a
    multimodal one is put back into it.
    """
    tokenizer_description = tokenizer.description if tokenizer else source.tokenizer
    model = source.config.model
    metadata = source.export_metadata
    # The stored key `family` holds the `model_type` of the Hugging Face model that this one descends from, if any.
    imported_model_type = metadata.family
    # Beside a Qwen2 model, transformers splits text by Qwen's rule, whatever the tokenizer's files say.
    avoids_qwen2 = (
        tokenizer_description and imported_model_type != "qwen2" and not splits_as_qwen(tokenizer_description)
    )
    avoided = "qwen2" if avoids_qwen2 else None
    match = match_architecture(model, imported_model_type, avoided, insists=bool(metadata.original))
    fits_original = match.model_type == imported_model_type and not model.vision
    if metadata.original and not fits_original:
        _log.warning("the model no longer fits the class that it came from, so that one's other weights are left out")
    original = Original(metadata.original if fits_original else {})
    unused_tensors = source.unused_tensors() if fits_original else {}
    # The class's version of the model may differ in ways that change no output, such as biases that are all zero.
    exported_model = match.model
    dtype = dtype or metadata.dtype
    if avoids_qwen2 and match.model_type == "qwen2":
        _log.warning("AutoTokenizer would take this tokenizer for Qwen's: open it with PreTrainedTokenizerFast")
    if quantize and match.model_type == "gpt2":
        raise InputError("GPT-2's class has no linear layers that a quantized format could name: leave out --quantize.")
    if quantize and match.model_type == "gpt_oss":
        raise InputError(
            "gpt-oss's experts are no linear layers that a quantized format could name: leave out --quantize."
        )
    architecture, files = _config_files(source, match, dtype)
    files |= original.files(files["config.json"], architecture)
    if tokenizer_description:
        files |= tokenizer_files_of(tokenizer_description, source.config)

    # The files are written into `draft`, and then moved to `folder`.
    with atomic_directory(folder, last="config.json") as draft:
        weights = cast_weights(equivalent_weights(source.weights(), model, exported_model), dtype)
        quantization = quantize(weights, exported_model, match.model_type, dtype) if quantize else None
        if quantization:
            unquantized = _unquantized_layers(weights, architecture, exported_model, quantization)
            files["config.json"]["quantization_config"] = quantization.config_field(
                original.unquantized(unquantized, unused_tensors)
            )
        groups = _tensor_groups(weights, architecture, exported_model, dtype, quantization)
        groups = [group.renamed(original.tensor_name) for group in groups]
        groups += [_Group.of(name, tensor, dtype) for name, tensor in unused_tensors.items()]
        files |= _write_shards(groups, draft)
        write_files(draft, files)
        for shard in draft.glob("*.safetensors"):  # safetensors makes its files readable only by their owner.
            shard.chmod((draft / "config.json").stat().st_mode)
    _log.info(
        "wrote %s: %s in %s%s",
        folder,
        files["config.json"]["architectures"][0],
        quantization.quantized_dtype if quantization else dtype,
        "" if tokenizer_description else ", without a tokenizer",
    )


def _config_files(source: SavedModel, match: ArchitectureMatch, dtype: str) -> tuple[HfArchitecture, dict[str, Any]]:
    """Returns the architecture that names the tensors, and the contents of the JSON configs by file name."""
    model = source.config.model
    metadata = source.export_metadata
    architecture = HF_ARCHITECTURES[match.model_type]
    max_length = metadata.context  # The longest sequence that the model is meant for.
    # RoPE scaling extends the length beyond that of the original training.
    if model.rotary.scaling in ("llama3", "yarn", "longrope") and max_length <= model.rotary.original_positions:
        max_length = max(max_length, int(model.rotary.original_positions * model.rotary.factor))
    token_ids = metadata.token_ids
    generation = metadata.generation
    if model.encoder:
        # This is a T5. transformers needs the decoder's start token, and also a padding token to shift the labels.
        start = model.encoder.start_token or 0
        decoder_ids = {"decoder_start_token_id": start, "pad_token_id": token_ids.get("pad_token_id") or start}
        token_ids = token_ids | decoder_ids
        generation = generation | decoder_ids
    length_field = architecture.max_length_field.name
    files: dict[str, Any] = {
        "config.json": {length_field: max_length, **write_model(model, match.model_type), **token_ids}
    }
    if model.vision:  # LLaVA's class wraps the decoder's, so its files replace the config.json from above.
        architecture, files = write_llava(match.model, match.model_type, {length_field: max_length, **token_ids})
    files["config.json"] |= {"dtype": dtype, "torch_dtype": dtype}  # Older versions of transformers read the second.
    # transformers' own bookkeeping, such as `_from_model_config`, describes the imported file and not this one.
    generation = {key: value for key, value in generation.items() if key[0] != "_" and key != "transformers_version"}
    if generation:
        files["generation_config.json"] = generation
    return architecture, files


def tokenizer_files_of(description: dict[str, Any], config: Config) -> dict[str, Any]:
    """Returns the contents of the tokenizer's files by name, with what the model's family, such as BERT, adds."""
    tokenizer = with_special_tokens(restore_tokenizer(description), config)
    files = tokenizer_files(tokenizer, add_start=config.data.add_start)
    return files | model_family(config.model).changed_tokenizer_files(files, tokenizer, config)


def _unquantized_layers(
    weights: Weights, architecture: HfArchitecture, model: ModelConfig, quantization: Quantization
) -> list[str]:
    """Returns transformers' names of the unquantized linear layers: the head, routers and MTP layers."""
    linear_names = ["lm_head"]
    for name, weight in weights.items():
        if len(weight.shape) <= 1 or name in quantization.scales:
            continue
        # A router and the experts' matrices have no `.weight` in mxla. `.tokens.` marks the embedding and the LM head.
        if name.endswith((".weight", ".router", ".up", ".down")) and ".tokens." not in name:
            _, hf_names = architecture.transform_and_names(name, model)
            linear_names += [hf_name.removesuffix(".weight") for hf_name in hf_names]
    return linear_names


class _Group(NamedTuple):
    """Tensors that are computed together, such as those of one mxla weight, and go into one file."""

    size: int  # About how many bytes they have.
    read: Callable[[], dict[str, np.ndarray]]

    @classmethod
    def of(cls, name: str, tensor: Weight, dtype: str) -> "_Group":
        return cls(math.prod(tensor.shape) * jnp.dtype(dtype).itemsize, lambda: {name: tensor.read()})

    def renamed(self, new_name: Callable[[str], str]) -> "_Group":
        return _Group(self.size, lambda: {new_name(name): tensor for name, tensor in self.read().items()})


def _tensor_groups(
    weights: Weights, architecture: HfArchitecture, model: ModelConfig, dtype: str, quantization: Quantization | None
) -> list[_Group]:
    """Returns the tensors of each weight, after those that the class expects though they affect no output."""

    def read(name: str) -> dict[str, np.ndarray]:
        # One mxla weight can be several tensors in transformers, as the fused QKV is. The transform splits it.
        transform, hf_names = architecture.transform_and_names(name, model)
        if quantization and name in quantization.scales:
            return quantization.tensors(name, weights[name].read(), transform, hf_names, model)
        tensors = dict(zip(hf_names, transform.split(weights[name].read(), model), strict=True))
        return tensors | dict.fromkeys(_mtp_copies(name, model), tensors[hf_names[0]])

    placeholders = {name: array.astype(dtype) for name, array in architecture.unused_tensors(model).items()}
    itemsize = jnp.dtype(dtype).itemsize
    groups = [
        _Group(math.prod(weight.shape) * itemsize, functools.partial(read, name)) for name, weight in weights.items()
    ]
    return [_Group(0, lambda: placeholders), *groups] if placeholders else groups


def _write_shards(groups: list[_Group], folder: Path) -> dict[str, Any]:
    """Writes the safetensors files, with one of them in memory at a time.

    Returns the contents of the index file by its name, or nothing if there is only one shard.
    """
    shards: list[list[_Group]] = []
    for group in groups:
        if not shards or sum(earlier.size for earlier in shards[-1]) + group.size > SHARD_BYTES:
            shards.append([])
        shards[-1].append(group)
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE_FILE
        tensors = {name: np.asarray(tensor, order="C") for group in shard for name, tensor in group.read().items()}
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.numpy.save_file(tensors, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {file}: {error}") from None
        weight_map |= dict.fromkeys(tensors, file)
    return {INDEX_FILE: {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}} if len(shards) > 1 else {}


def _mtp_copies(name: str, model: ModelConfig) -> list[str]:
    """Returns the further names to save a weight under, which only the embedding and the LM head have.

    Each multi-token prediction (MTP) layer is saved with a copy of both, under the names in `MTP_COPY_NAMES`.
    """
    serves_as = [name]  # A tied embedding is also the LM head.
    if model.tied_head and name.startswith("embedding.tokens"):
        serves_as.append("head.tokens.weight")
    mtp_layers = range(model.layers, model.layers + model.mtp_layers)
    copy_names = [MTP_COPY_NAMES[weight] for weight in serves_as if weight in MTP_COPY_NAMES]
    return [f"model.layers.{layer}.{copy_name}" for layer in mtp_layers for copy_name in copy_names]
