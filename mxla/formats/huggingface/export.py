"""Writes a model as a Hugging Face folder: config.json, safetensors shards and the tokenizer's files."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from mxla.checkpoint.source import SavedModel, Weights
from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.data.tokenizers.export import splits_as_qwen, tokenizer_files
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError
from mxla.formats.exporting import as_stored, atomic_directory, write_files
from mxla.formats.huggingface.compressed import Quantization
from mxla.formats.huggingface.configs import write_model
from mxla.formats.huggingface.families import HF_ARCHITECTURES
from mxla.formats.huggingface.family import COPIES, HfArchitecture
from mxla.formats.huggingface.folder import INDEX, SINGLE
from mxla.formats.huggingface.llava import write_llava
from mxla.formats.huggingface.matching import ArchitectureMatch, match_architecture, rewritten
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
    with the weights as they would otherwise be written, their model config, the `model_type` and the dtype.
    """
    description = tokenizer.description if tokenizer else source.tokenizer
    model = source.config.model
    metadata = source.published
    # Beside a Qwen2 model, transformers splits text by Qwen's rule, whatever the tokenizer's files say.
    avoids_qwen2 = description and metadata.family != "qwen2" and not splits_as_qwen(description)
    match = match_architecture(model, metadata.family, "qwen2" if avoids_qwen2 else None)
    dtype = dtype or metadata.dtype
    if avoids_qwen2 and match.kind == "qwen2":
        _log.warning("AutoTokenizer would take this tokenizer for Qwen's: open it with PreTrainedTokenizerFast")
    if quantize and match.kind == "gpt2":
        raise InputError("GPT-2's class has no linear layers that a quantized format could name: leave out --quantize.")
    family, files = _config_files(source, match, dtype)
    if description:
        files |= _tokenizer_files(description, source.config)

    with atomic_directory(folder, last="config.json") as draft:
        weights = as_stored(rewritten(source.weights(), model, match.model), dtype)
        quantization = quantize(weights, match.model, match.kind, dtype) if quantize else None
        if quantization:
            unquantized = _unquantized_layers(weights, family, match.model, quantization)
            files["config.json"]["quantization_config"] = quantization.config_field(unquantized)
        files |= _write_shards(weights, family, match.model, dtype, quantization, draft)
        write_files(draft, files)
        for shard in draft.glob("*.safetensors"):  # safetensors makes its files readable only by their owner.
            shard.chmod((draft / "config.json").stat().st_mode)
    _log.info(
        "wrote %s: %s in %s%s",
        folder,
        files["config.json"]["architectures"][0],
        quantization.kind if quantization else dtype,
        "" if description else ", without a tokenizer",
    )


def _config_files(source: SavedModel, match: ArchitectureMatch, dtype: str) -> tuple[HfArchitecture, dict[str, Any]]:
    """Returns the architecture that names the tensors, and the contents of the JSON configs by file name."""
    model = source.config.model
    metadata = source.published
    family = HF_ARCHITECTURES[match.kind]
    context = metadata.context
    if model.rotary.scaling in ("llama3", "yarn") and context <= model.rotary.original_positions:
        context = max(context, int(model.rotary.original_positions * model.rotary.factor))
    token_ids = metadata.token_ids
    generation = metadata.generation
    if model.encoder:  # transformers starts T5's decoder with the first id, and needs the second to shift the labels.
        start = model.encoder.start_token or 0
        decoder_ids = {"decoder_start_token_id": start, "pad_token_id": token_ids.get("pad_token_id") or start}
        token_ids = token_ids | decoder_ids
        generation = generation | decoder_ids
    context_field = family.context[0]
    files: dict[str, Any] = {"config.json": {context_field: context, **write_model(model, match.kind), **token_ids}}
    if model.vision:
        family, files = write_llava(match.model, match.kind, {context_field: context, **token_ids})
    files["config.json"] |= {"dtype": dtype, "torch_dtype": dtype}
    generation = {key: value for key, value in generation.items() if key[0] != "_" and key != "transformers_version"}
    if generation:
        files["generation_config.json"] = generation
    return family, files


def _tokenizer_files(description: dict[str, Any], config: Config) -> dict[str, Any]:
    """Returns the contents of the tokenizer's files by name, with what the model's family adds to them."""
    tokenizer = with_special_tokens(restore_tokenizer(description), config)
    files = tokenizer_files(tokenizer, add_start=config.data.add_start)
    return files | model_family(config.model).changed_tokenizer_files(files, tokenizer, config)


def _unquantized_layers(
    weights: Weights, family: HfArchitecture, model: ModelConfig, quantization: Quantization
) -> list[str]:
    """Returns transformers' names of the unquantized linear layers: the head, routers and MTP layers."""
    layers = ["lm_head"]
    for name, weight in weights.items():
        if len(weight.shape) <= 1 or name in quantization.scales:
            continue
        if name.endswith((".weight", ".router", ".up", ".down")) and ".tokens." not in name:
            _, hf_names = family.form(name, model)
            layers += [hf_name.removesuffix(".weight") for hf_name in hf_names]
    return layers


def _write_shards(
    weights: Weights,
    family: HfArchitecture,
    model: ModelConfig,
    dtype: str,
    quantization: Quantization | None,
    folder: Path,
) -> dict[str, Any]:
    """Writes the safetensors files, with one of them in memory at a time.

    Returns the contents of the index file by its name, or nothing if there is only one shard.
    """
    sizes = {name: math.prod(weight.shape) * jnp.dtype(dtype).itemsize for name, weight in weights.items()}
    shards: list[list[str]] = []
    for name, size in sizes.items():
        if not shards or sum(map(sizes.__getitem__, shards[-1])) + size > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE
        tensors = {name: filler.astype(dtype) for name, filler in family.fillers(model).items() if number == 1}
        for name in names:
            transform, hf_names = family.form(name, model)
            if quantization and name in quantization.scales:
                parts = quantization.tensors(name, weights[name].read(), transform, hf_names, model)
            else:
                parts = dict(zip(hf_names, transform.split(weights[name].read(), model), strict=True))
            tensors |= {key: np.ascontiguousarray(part) for key, part in parts.items()}
            for copy in _mtp_copies(name, model):
                tensors[copy] = tensors[hf_names[0]]
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.numpy.save_file(tensors, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {file}: {error}") from None
        weight_map |= dict.fromkeys(tensors, file)
    return {INDEX: {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}} if len(shards) > 1 else {}


def _mtp_copies(name: str, model: ModelConfig) -> list[str]:
    """Returns the further names to save a weight under: each MTP layer repeats the embedding and the LM head."""
    roles = [name]
    if model.tied_head and name.startswith("embedding.tokens"):
        roles.append("head.tokens.weight")
    mtp_layers = range(model.layers, model.layers + model.mtp_layers)
    return [f"model.layers.{layer}.{COPIES[role]}" for layer in mtp_layers for role in roles if role in COPIES]
