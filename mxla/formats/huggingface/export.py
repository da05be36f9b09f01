"""Writes a model as a Hugging Face folder."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from mxla.checkpoint.source import SavedModel, Weights
from mxla.config.model import ModelConfig
from mxla.data.chat.conversations import ChatFormat
from mxla.data.tokenizers.export import framed, splits_as_qwen, tokenizer_files
from mxla.data.tokenizers.special_tokens import with_special_tokens
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError
from mxla.formats.exporting import as_stored, atomic_directory, write_files
from mxla.formats.huggingface.compressed import Quantization
from mxla.formats.huggingface.configs import write_model
from mxla.formats.huggingface.families import FAMILIES
from mxla.formats.huggingface.family import COPIES, HfArchitecture
from mxla.formats.huggingface.folder import INDEX, SINGLE
from mxla.formats.huggingface.llava import write_llava
from mxla.formats.huggingface.matching import match_architecture, rewritten

SHARD_BYTES = 5 * 10**9
_log = logging.getLogger(__name__)


def export(
    source: SavedModel,
    folder: Path,
    dtype: str | None = None,
    tokenizer: Tokenizer | None = None,
    quantize: Callable[[Weights, ModelConfig, str, str], Quantization] | None = None,
) -> None:
    """The files appear only when they are whole, config.json last. `tokenizer` replaces the source's.

    `quantize` is given the model as it would otherwise be written, its family and its type.
    """
    description = tokenizer.description if tokenizer else source.tokenizer
    model, published = source.config.model, source.published
    # Beside a Qwen2 model, transformers splits text by Qwen's rule, whatever the tokenizer's files say.
    foreign = description and published.family != "qwen2" and not splits_as_qwen(description)
    found, dtype = match_architecture(model, published.family, "qwen2" if foreign else None), dtype or published.dtype
    if foreign and found.kind == "qwen2":
        _log.warning("AutoTokenizer would take this tokenizer for Qwen's: open it with PreTrainedTokenizerFast")
    if quantize and found.kind == "gpt2":
        raise InputError("GPT-2's class has no linear layers that a quantized format could name: leave out --quantize.")
    family, context = FAMILIES[found.kind], published.context
    if model.rotary.scaling in ("llama3", "yarn") and context <= model.rotary.original_positions:
        context = max(context, int(model.rotary.original_positions * model.rotary.factor))
    ids, generation = published.token_ids, published.generation
    if model.encoder:  # transformers starts the decoder with the one, and shifts its labels with the other.
        first = {
            "decoder_start_token_id": (start := model.encoder.start_token or 0),
            "pad_token_id": ids.get("pad_token_id") or start,
        }
        ids, generation = ids | first, generation | first
    files: dict[str, Any] = {"config.json": {family.context[0]: context, **write_model(model, found.kind), **ids}}
    if model.vision:
        family, files = write_llava(found.model, found.kind, {family.context[0]: context, **ids})
    files["config.json"] |= {"dtype": dtype, "torch_dtype": dtype}
    if generation := {k: v for k, v in generation.items() if k[0] != "_" and k != "transformers_version"}:
        files["generation_config.json"] = generation
    if description:
        own = with_special_tokens(restore_tokenizer(description), source.config)
        files |= tokenizer_files(own, add_start=source.config.data.add_start)
        if model.vision and "chat_template.jinja" in files:
            files["chat_template.jinja"] = ChatFormat(own).taking_parts()
        files |= framed(files, own, source.config) if model.masked else {}

    with atomic_directory(folder, last="config.json") as draft:
        weights = as_stored(rewritten(source.weights(), model, found.model), dtype)
        quantization = quantize(weights, found.model, found.kind, dtype) if quantize else None
        if quantization:
            whole = _left_whole(weights, family, found.model, quantization)
            files["config.json"]["quantization_config"] = quantization.described(whole)
        write_files(draft, files | _write_shards(weights, family, found.model, dtype, quantization, draft))
        for shard in draft.glob("*.safetensors"):  # The library makes them private.
            shard.chmod((draft / "config.json").stat().st_mode)
    without = "" if description else ", without a tokenizer"
    _log.info(
        "wrote %s: %s in %s%s",
        folder,
        files["config.json"]["architectures"][0],
        quantization.kind if quantization else dtype,
        without,
    )


def _left_whole(weights: Weights, family: HfArchitecture, model: ModelConfig, quantization: Quantization) -> list[str]:
    """Their linear layers that are not quantized: the head, routers, and what predicts further ahead."""
    others = (name for name, x in weights.items() if len(x.shape) > 1 and name not in quantization.scales)
    matrices = (
        name for name in others if name.endswith((".weight", ".router", ".up", ".down")) and ".tokens." not in name
    )
    return ["lm_head", *(theirs.removesuffix(".weight") for name in matrices for theirs in family.form(name, model)[1])]


def _write_shards(
    weights: Weights,
    family: HfArchitecture,
    model: ModelConfig,
    dtype: str,
    quantization: Quantization | None,
    folder: Path,
) -> dict[str, Any]:
    """Holds one shard at a time. Returns the index, if there are several."""
    sizes = {name: math.prod(weight.shape) * jnp.dtype(dtype).itemsize for name, weight in weights.items()}
    shards: list[list[str]] = []
    for name, size in sizes.items():
        if not shards or sum(map(sizes.__getitem__, shards[-1])) + size > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    places: dict[str, str] = {}
    total = 0
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SINGLE
        tensors = {name: x.astype(dtype) for name, x in family.fillers(model).items() if number == 1}
        for name in names:
            form, theirs = family.form(name, model)
            if quantization and name in quantization.scales:
                parts = quantization.tensors(name, weights[name].read(), form, theirs, model)
            else:
                parts = dict(zip(theirs, form.split(weights[name].read(), model), strict=True))
            tensors |= {key: np.ascontiguousarray(part) for key, part in parts.items()}
            for layer in range(model.layers, model.layers + model.mtp_layers):
                copied = [name, *["head.tokens.weight"] * (model.tied_head and name.startswith("embedding.tokens"))]
                tensors |= {
                    f"model.layers.{layer}.{COPIES[key]}": tensors[theirs[0]] for key in copied if key in COPIES
                }
        total += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.numpy.save_file(tensors, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {file}: {error}") from None
        places |= dict.fromkeys(tensors, file)
    return {INDEX: {"metadata": {"total_size": total}, "weight_map": places}} if len(shards) > 1 else {}
