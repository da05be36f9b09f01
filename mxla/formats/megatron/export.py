"""Writes a model as a Megatron checkpoint in the `torch_dist` format, with the flags that describe it.

`mxla export` calls `export`. The `source` is a saved model of any format, and `source.export_metadata` holds what it
records for its exports, such as its dtype and context length. `TRACKER`, `METADATA` and `COMMON` name Megatron's files
latest_checkpointed_iteration.txt, .metadata and common.pt. `table()` lists all of Megatron's flags, each with its
`kind`, and `MegatronTensor` gives a weight's keys and form in Megatron. A *key* is a name in Megatron's state dict.
"""

import argparse
import io
import json
import logging
import pickle
import re
import shlex
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from mxla.checkpoint.megatron_folders import COMMON, METADATA, TRACKER
from mxla.checkpoint.source import SavedModel, Weights
from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.data.tokenizers.export import tokenizer_files
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.exporting import atomic_directory, cast_weights, write_files
from mxla.formats.huggingface.matching import differences, equivalent_weights
from mxla.formats.megatron.flags import Arguments, as_list, parse, table
from mxla.formats.megatron.model import flags_of, model_refusals, model_settings
from mxla.formats.megatron.tensors import MegatronTensor
from mxla.formats.megatron.tokenizers import TOKENIZER

_DATA_FILE = "__0_0.distcp"
_FORMAT = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
# Megatron expects an `_extra_state` entry for each of these modules. Transformer Engine gives its norms one too.
# Mamba's input projection is saved in parts, and `.z`, the first, stands for them all.
_HAS_EXTRA_STATE = re.compile(
    r"(.*\.(?:linear_\w+|\w+_proj|\w*layernorm|final_norm|out_norm|[eh]norm))\.weight(?:\.z)?"
)
_log = logging.getLogger(__name__)


def export(source: SavedModel, folder: Path, dtype: str | None = None, tokenizer: Tokenizer | None = None) -> None:
    """Writes the weights into `folder` as a `release` checkpoint, which has no optimizer state.

    Beside it go flags.txt, with the model's Megatron flags, and the tokenizer. `tokenizer` and `dtype` replace the
    source's. Raises `InputError` unless `folder` is missing or empty, torch is installed, and Megatron's flags can
    express the model.
    """
    try:
        import torch  # noqa: F401
    except ImportError:
        raise InputError("Writing a Megatron checkpoint needs torch: pip install 'mxla[megatron]'.") from None
    tokenizer = tokenizer or (restore_tokenizer(source.tokenizer) if source.tokenizer else None)
    model = source.config.model
    dtype = dtype or source.export_metadata.dtype  # The dtype that the model records for its exports.
    files = tokenizer_files(tokenizer, add_start=source.config.data.add_start) if tokenizer else {}
    tokenizer_size = tokenizer.size if tokenizer else model.vocabulary
    flags = flags_of(model) + _vocabulary_and_dtype_flags(source, dtype, tokenizer_size)
    args = parse(flags)
    megatron_model = _model_from_flags(model, args)
    # The files are written into `draft`, and appear in `folder` when all are whole, the tracker file last.
    with atomic_directory(folder, last=TRACKER) as draft:
        # `equivalent_weights` makes up for settings that differ in Megatron's model, as by adding biases of zero.
        weights = cast_weights(equivalent_weights(source.weights(), model, megatron_model), dtype)
        _write_checkpoint(draft / "release", weights, megatron_model, args)
        write_files(draft, {TRACKER: "release", "flags.txt": "".join(f"{shlex.quote(flag)}\n" for flag in flags)})
        write_files(draft, {f"{TOKENIZER}/{name}": content for name, content in files.items()})
    _log.info("wrote %s in %s: its flags.txt describes the model to Megatron", folder, dtype)


def _vocabulary_and_dtype_flags(source: SavedModel, dtype: str, tokenizer_size: int) -> list[str]:
    """Returns the flags for the vocabulary, the context length and the dtype.

    Megatron must pad `tokenizer_size` to exactly the rows of the embedding: an extra row would join the softmax.
    """
    model = source.config.model
    rows = model.vocabulary
    powers_of_two = [2**power for power in range(13)]
    # This is the smallest power of two that pads the size up to `rows`, or else `rows` itself.
    multiple = next((size for size in powers_of_two if tokenizer_size + -tokenizer_size % size == rows), rows)
    flags = [f"--vocab-size={tokenizer_size}", f"--make-vocab-size-divisible-by={multiple}"]
    if model.positions != "learned":  # With learned positions, the model's own flags state this one.
        max_length = source.export_metadata.context
        flags.append(f"--max-position-embeddings={max_length}")
    return flags + {"bfloat16": ["--bf16"], "float16": ["--fp16"]}.get(dtype, [])


def _model_from_flags(model: ModelConfig, args: Arguments) -> ModelConfig:
    """Returns the model that Megatron builds from `args`, and refuses if it computes another function.

    Reading the flags back means that the import's translation alone decides what can be exported.
    """
    reasons = "".join(f" {reason}" for reason in model_refusals(args).values())
    megatron_model = Config.from_settings(model_settings(args), {"model.vocab_size": model.vocabulary}).model
    unsupported, _ = differences(model, megatron_model)
    differing = " and ".join(f"model.{name}={value}" for name, value in unsupported.items())
    if reasons or differing:
        raise InputError(f"Megatron's flags cannot express {differing or 'this model'}.{reasons}")
    return megatron_model


def _write_checkpoint(folder: Path, weights: Weights, model: ModelConfig, args: Arguments) -> None:
    """Writes the `torch_dist` files one weight at a time. torch's own writer needs all in memory at once."""
    import torch
    from torch.distributed.checkpoint import filesystem, metadata

    # Megatron stacks the layers only if they are all alike.
    stacked = not model.hybrid and args.moe_layer_freq == 1 and not args.linear_attention_freq
    entries: dict[str, Any] = {}
    storage_infos: dict[Any, Any] = {}
    folder.mkdir()

    def store(value: Any, key: str, starts: Any = None) -> None:
        """Appends one object to the data file, and records where. `starts` are a chunk's offsets in its tensor."""
        content = io.BytesIO()
        torch.save(value, content)
        storage_infos[metadata.MetadataIndex(key, starts)] = filesystem._StorageInfo(
            _DATA_FILE, file.tell(), content.tell()
        )
        file.write(content.getbuffer())

    with (folder / _DATA_FILE).open("wb") as file:
        for name, weight in weights.items():
            tensor = MegatronTensor(name, weight.shape, model)
            # The later locations are those of Megatron's other layer specs. A fused weight may have several keys.
            keys, layer = tensor.locations(stacked=stacked)[0]
            # If the layers are stacked, this holds one pair: this layer's index and the number of layers.
            layer_axis = [] if layer is None else [(layer, model.layers)]
            parts = dict(
                zip(keys, tensor.split(weight.read() - tensor.offset if tensor.offset else weight.read()), strict=True)
            )
            for key, part in parts.items():
                chunk = torch.from_numpy(np.array(part, np.float32, order="C")).to(getattr(torch, part.dtype.name))
                chunk = chunk[None] if layer_axis else chunk
                starts = torch.Size([index for index, _ in layer_axis] + [0] * part.ndim)
                size = torch.Size([count for _, count in layer_axis] + list(part.shape))
                entry = metadata.TensorStorageMetadata(metadata.TensorProperties(chunk.dtype), size, [])
                entries.setdefault(key, entry).chunks.append(metadata.ChunkStorageMetadata(starts, chunk.shape))
                store(chunk, key, starts)
                for state_key in _extra_state_keys(key, layer_axis, experts=len(part)):
                    entries[state_key] = metadata.BytesStorageMetadata()
                    store([None], state_key)
    index = metadata.Metadata(entries, {}, storage_infos, metadata.StorageMeta(save_id=str(uuid.uuid4())))
    (folder / METADATA).write_bytes(pickle.dumps(index))
    (folder / "metadata.json").write_text(json.dumps(_FORMAT))
    torch.save({"args": _saved_arguments(args, model), "checkpoint_version": 3.0, "iteration": 0}, folder / COMMON)


def _extra_state_keys(key: str, layer_axis: list[tuple[int, int]], experts: int) -> list[str]:
    """Returns the keys of the `_extra_state` entries that Megatron expects beside the tensor `key`.

    Each ends in `shard_INDICES_SIZES`, which gives its position among the layers (`layer_axis`) and the experts.
    `experts` is their number, and is used only if `key` is an experts' tensor.
    """
    module = _HAS_EXTRA_STATE.fullmatch(key)
    if not module:
        return []
    if ".experts.experts." in key:
        positions = [[*layer_axis, (expert, experts)] for expert in range(experts)]
    else:
        positions = [layer_axis or [(0, 1)]]
    keys = []
    for axes in positions:
        indices = ".".join(str(index) for index, _ in axes)
        sizes = ".".join(str(size) for _, size in axes)
        keys.append(f"{module[1]}._extra_state/shard_{indices}_{sizes}")
    return keys


def _saved_arguments(args: Arguments, model: ModelConfig) -> argparse.Namespace:
    """Returns the `args` to save: the model's flags, what Megatron derives, and older releases' names."""
    values = {flag.name: getattr(args, flag.name) for flag in table().values() if flag.kind == "model"}
    values |= {name: getattr(args, name) for name in ("bf16", "fp16", "vocab_size", "make_vocab_size_divisible_by")}
    values |= {"kv_channels": model.nope_dim, "ffn_hidden_size": model.ffn_dim, "padded_vocab_size": model.vocabulary}
    values |= {"norm_epsilon": model.norm_epsilon, "apply_layernorm_1p": model.zero_centered_norm}
    values |= {"moe_router_load_balancing_type": as_list(args.moe_router_load_balancing_type)[0]}
    values |= {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "consumed_train_samples": 0}
    return argparse.Namespace(**values)
