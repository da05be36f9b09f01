"""Writes a model as a Megatron checkpoint."""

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
from mxla.data.tokenizers.tokenizer import Tokenizer, restore_tokenizer
from mxla.errors import InputError
from mxla.formats.exporting import as_stored, atomic_directory, write_files
from mxla.formats.huggingface.matching import differences, rewritten
from mxla.formats.megatron.flags import Arguments, as_list, parse, table
from mxla.formats.megatron.model import flags_of, model_refusals, model_settings
from mxla.formats.megatron.saved import TOKENIZER
from mxla.formats.megatron.tensors import ROUTER_BIAS, Tensor

_CHUNKS = "__0_0.distcp"
_FORMAT = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_FORMAT |= {"common_backend": "torch", "common_backend_version": 1}
# Megatron wants an entry for the state of each of these modules. Transformer Engine gives its norms one too.
_WITH_STATE = re.compile(r"(.*\.(?:linear_\w+|\w+_proj|\w*layernorm|final_norm|[eh]norm))\.weight(?:\.z)?")
_log = logging.getLogger(__name__)


def export(source: SavedModel, folder: Path, dtype: str | None = None, tokenizer: Tokenizer | None = None) -> None:
    """Only the weights, as a `release`. `tokenizer` replaces the source's."""
    try:
        import torch  # noqa: F401
    except ImportError:
        raise InputError("Writing a Megatron checkpoint needs torch: pip install 'mxla[megatron]'.") from None
    tokenizer = tokenizer or (restore_tokenizer(source.tokenizer) if source.tokenizer else None)
    ours, dtype = source.config.model, dtype or source.published.dtype
    files = tokenizer_files(tokenizer, add_start=source.config.data.add_start) if tokenizer else {}
    words = flags_of(ours) + _further_flags(source, dtype, tokenizer.size if tokenizer else ours.vocabulary)
    theirs = _expressed(ours, args := parse(words))
    with atomic_directory(folder, last=TRACKER) as draft:
        weights = as_stored(rewritten(source.weights(), ours, theirs), dtype)
        _write(draft / "release", weights, theirs, args)
        write_files(draft, {TRACKER: "release", "flags.txt": "".join(f"{shlex.quote(x)}\n" for x in words)})
        write_files(draft, {f"{TOKENIZER}/{name}": content for name, content in files.items()})
    _log.info("wrote %s in %s: its flags.txt describes the model to Megatron", folder, dtype)


def _further_flags(source: SavedModel, dtype: str, tokens: int) -> list[str]:
    """Megatron must pad the tokenizer's size to just our rows: any further one would take part in the softmax."""
    model = source.config.model
    rows = model.vocabulary
    multiple = next((n for n in (2**power for power in range(13)) if tokens + -tokens % n == rows), rows)
    words = [f"--vocab-size={tokens}", f"--make-vocab-size-divisible-by={multiple}"]
    words += [f"--max-position-embeddings={source.published.context}"] * (model.positions != "learned")
    return words + {"bfloat16": ["--bf16"], "float16": ["--fp16"]}.get(dtype, [])


def _expressed(ours: ModelConfig, args: Arguments) -> ModelConfig:
    """Reads the flags back, so that what is refused follows from the one translation."""
    why = "".join(f" {reason}" for reason in model_refusals(args).values())
    theirs = Config.from_settings(model_settings(args), {"model.vocab_size": ours.vocabulary}).model
    faults = " and ".join(f"model.{name}={value}" for name, value in differences(ours, theirs)[0].items())
    if why or faults:
        raise InputError(f"Megatron's flags cannot express {faults or 'this model'}.{why}")
    return theirs


def _write(folder: Path, weights: Weights, model: ModelConfig, args: Arguments) -> None:
    """In torch's distributed format, whose own writer would need all the weights in memory at once."""
    import torch
    from torch.distributed.checkpoint import filesystem, metadata

    stacked = not model.hybrid and args.moe_layer_freq == 1
    described: dict[str, Any] = {}
    places: dict[Any, Any] = {}
    folder.mkdir()

    def store(value: Any, key: str, starts: Any = None) -> None:
        torch.save(value, content := io.BytesIO())
        places[metadata.MetadataIndex(key, starts)] = filesystem._StorageInfo(_CHUNKS, file.tell(), content.tell())
        file.write(content.getbuffer())

    with (folder / _CHUNKS).open("wb") as file:
        for name, weight in weights.items():
            tensor = Tensor(name, weight.shape, model)
            keys, layer = tensor.places(stacked=stacked)[0]
            stack = [] if layer is None else [(layer, model.layers)]
            parts = dict(zip(keys, tensor.split(weight.read()), strict=True))
            if name.endswith(".router") and args.add_bias_linear:
                parts[keys[0].replace("mlp.router.weight", ROUTER_BIAS)] = np.zeros_like(parts[keys[0]][:, 0])
            for key, part in parts.items():
                chunk = torch.from_numpy(np.array(part, np.float32, order="C")).to(getattr(torch, part.dtype.name))
                chunk = chunk[None] if stack else chunk
                starts = torch.Size([n for n, _ in stack] + [0] * part.ndim)
                size = torch.Size([n for _, n in stack] + list(part.shape))
                whole = metadata.TensorStorageMetadata(metadata.TensorProperties(chunk.dtype), size, [])
                described.setdefault(key, whole).chunks.append(metadata.ChunkStorageMetadata(starts, chunk.shape))
                store(chunk, key, starts)
                for state in _states(key, stack, len(part)):
                    described[state] = metadata.BytesStorageMetadata()
                    store([None], state)
    index = metadata.Metadata(described, {}, places, metadata.StorageMeta(save_id=str(uuid.uuid4())))
    (folder / METADATA).write_bytes(pickle.dumps(index))
    (folder / "metadata.json").write_text(json.dumps(_FORMAT))
    torch.save({"args": _saved(args, model), "checkpoint_version": 3.0, "iteration": 0}, folder / COMMON)


def _states(key: str, stack: list[tuple[int, int]], experts: int) -> list[str]:
    if not (module := _WITH_STATE.fullmatch(key)):
        return []
    axes = [[*stack, (n, experts)] for n in range(experts)] if ".experts.experts." in key else [stack or [(0, 1)]]
    names = ("_".join(".".join(map(str, side)) for side in zip(*own, strict=True)) for own in axes)
    return [f"{module[1]}._extra_state/shard_{name}" for name in names]


def _saved(args: Arguments, model: ModelConfig) -> argparse.Namespace:
    """With the values that Megatron works out, and the names of its older releases too."""
    values = {flag.name: getattr(args, flag.name) for flag in table().values() if flag.kind == "model"}
    values |= {name: getattr(args, name) for name in ("bf16", "fp16", "vocab_size", "make_vocab_size_divisible_by")}
    values |= {"kv_channels": model.nope_dim, "ffn_hidden_size": model.hidden, "padded_vocab_size": model.vocabulary}
    values |= {"norm_epsilon": model.norm_epsilon, "apply_layernorm_1p": model.zero_centered_norm}
    values |= {"moe_router_load_balancing_type": as_list(args.moe_router_load_balancing_type)[0]}
    values |= {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "consumed_train_samples": 0}
    return argparse.Namespace(**values)
