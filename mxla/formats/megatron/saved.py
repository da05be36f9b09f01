"""A Megatron checkpoint as a saved model."""

import functools
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mxla.checkpoint.megatron_folders import METADATA
from mxla.checkpoint.source import ExportMetadata, Progress, Weight, Weights, weight_shapes
from mxla.config import Config
from mxla.config.training import TrainConfig
from mxla.data.tokenizers.loading import has_tokenizer, load_tokenizer
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments
from mxla.formats.megatron.model import model_refusals, model_settings
from mxla.formats.megatron.rules import naming_flags
from mxla.formats.megatron.shards import Shards, latest
from mxla.formats.megatron.tensors import ROUTER_BIAS, Tensor

TOKENIZER = "tokenizer"  # A folder beside the checkpoints, in which an export leaves it.
_EMBEDDING = "embedding.word_embeddings.weight"
_OF_THE_OPTIMIZER = re.compile(r"(?:chained_\d+\.)*optimizer\.state\.(\w+)\.(.*)")


class _Lazy:
    """An array that is read when it is indexed."""

    dtype = np.dtype(np.float32)

    def __init__(self, weight: Weight) -> None:
        self.shape, self._read = weight.shape, weight.read

    def __getitem__(self, box: Any) -> np.ndarray:
        return self._read()[box]


class MegatronCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.path = latest(folder)
        self._shards = Shards(self.path)
        self.common = self._shards.common()
        self.saved_arguments: dict[str, Any] = getattr(self.common.get("args"), "fields", {})
        if not self.saved_arguments or _EMBEDDING not in self._shards.shapes:
            raise InputError(f"{self.path} lacks the arguments or the embedding that Megatron-LM saves with a decoder.")
        if any(name.startswith(("lm_head.", "encoder.")) for name in self._shards.shapes):
            raise InputError(f"{self.path} holds a BERT or a T5. Of Megatron's checkpoints, only a decoder's is read.")
        self._args = args = Arguments()
        args.take(self.saved_arguments, "model", "routing", "architecture")
        if refused := args.refusals() | model_refusals(args):
            listed = "".join(f"\n  {flag}: {why}" for flag, why in refused.items())
            raise InputError(f"{self.path} was trained with flags that are unsupported:{listed}")
        args.take(self.saved_arguments, "data", "precision")
        args.is_hybrid_model = args.is_hybrid_model or "decoder.final_norm.weight" in self._shards.shapes
        sizes = {"model.vocab_size": self._shards.shapes[_EMBEDDING][0]}
        sizes["train.seq_len"] = args.seq_length or min(self.published.context, TrainConfig().seq_len)
        with naming_flags():
            self.config = Config.from_settings(model_settings(args), sizes, self._tokenizer_settings())

    def _tokenizer_settings(self) -> dict[str, Any]:
        """Only what lies beside it: the paths in its arguments are those of another machine."""
        folder = self.path.parent / TOKENIZER
        return {"data.tokenizer": folder} if has_tokenizer(folder) else {}

    @functools.cached_property
    def tokenizer(self) -> dict[str, Any] | None:
        return load_tokenizer(self.config.data).description if self._tokenizer_settings() else None

    @property
    def published(self) -> ExportMetadata:
        args = self._args
        dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
        return ExportMetadata(context=args.max_position_embeddings or args.seq_length or 1, dtype=dtype)

    @property
    def fingerprint(self) -> int:
        """The metadata has an id that is drawn for each save."""
        return zlib.crc32((self.path / METADATA).read_bytes())

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        model = self.config.model
        return {name: Tensor(name, shape, model) for name, shape in weight_shapes(model).items()}

    def _found(self, stored: dict[str, str], used: set[str], fault: Callable[[str], None]) -> dict[str, Weight]:
        """`stored` maps a weight's key to the tensor to read for it. `fault` is told what is missing or misshapen."""
        shards, found = self._shards, {}
        for name, tensor in self._tensors.items():
            places = [*tensor.places(stacked=False), *tensor.places(stacked=True)]
            if not (place := next((x for x in places if stored.keys() >= set(x.keys)), None)):
                fault(f"lacks {places[0].keys[0]}")
                continue
            keys, stack = [stored[key] for key in place.keys], (self.config.model.layers,) * (place.layer is not None)
            have, need = [shards.shapes[key] for key in keys], [stack + shape for shape in tensor.shapes]
            if have != need:
                fault(f"holds {keys[0]} with the shape {have[0]}, but its arguments mean {need[0]}")
                continue
            used.update(keys)
            found[name] = Weight(tensor.shape, functools.partial(self._read, tensor, keys, place.layer))
        return found

    def _read(self, tensor: Tensor, keys: list[str], layer: int | None) -> np.ndarray:
        return tensor.join([self._shards.read(key, layer) for key in keys])

    def weights(self) -> Weights:
        def refuse(why: str) -> None:
            raise InputError(f"{self.path} {why}.")

        keys = {key for key in self._shards.shapes if not re.match(r"(chained_\d+\.)*optimizer\.|.*_extra_state", key)}
        found = self._found({key: key for key in keys}, used := set[str](), refuse)
        for key in (key for key in keys if key.endswith(ROUTER_BIAS)):
            if self._shards.read(key).any():
                refuse(f"holds {key}, a trained bias of the router's logits, which mxla's router lacks")
            used.add(key)
        if unused := sorted(keys - used):
            refuse(f"holds {', '.join(unused[:3])}, for which the model of its arguments has no place")
        return found

    def _of_the_optimizer(self, *kinds: str) -> dict[str, Weight]:
        matches = filter(None, map(_OF_THE_OPTIMIZER.fullmatch, self._shards.shapes))
        return self._found({x[2]: x[0] for x in matches if x[1] in kinds}, set(), lambda _: None)

    @property
    def progress(self) -> Progress | None:
        step = self.common.get("iteration")
        if self.path.name == "release" or not isinstance(step, int) or not step:
            return None
        samples = self.saved_arguments.get("consumed_train_samples", 0)
        return Progress(
            step, samples, lambda: {**self.weights(), **self._of_the_optimizer("fp32_param", "param")}, self._moments
        )

    def _moments(self) -> dict[str, Any]:
        """Refuses a checkpoint from which they cannot be read."""
        first, second = self._of_the_optimizer("exp_avg"), self._of_the_optimizer("exp_avg_sq")
        if not first.keys() == second.keys() == {name for name in self._tensors if not name.endswith("router_bias")}:
            if any("optimizer." in key for key in self._shards.shapes):
                fault = "does not hold Adam's state by parameter, and mxla cannot read the distributed optimizer's form"
                remedy = "Have Megatron save it once more with --dist-ckpt-optim-fully-reshardable, or go on"
            else:
                fault, remedy = "holds no state of the optimizer", "Go on"
            raise InputError(
                f"{self.path} {fault}. {remedy} with a fresh optimizer: --no-load-optim, which also starts the "
                "schedule again (for `mxla train`, checkpoint.take_over=position)."
            )
        arrays = {
            f"{kind}.{name}": _Lazy(x) for kind, own in (("mu", first), ("nu", second)) for name, x in own.items()
        }
        return {
            "count": np.array(_adams_step(self.common.get("optimizer")) or self.common["iteration"], np.int32)
        } | arrays


def _adams_step(state: Any) -> int | None:
    """It lags the iteration by the steps that were skipped. Each of Megatron's optimizers nests it in its own way."""
    if not isinstance(state, dict | list):
        return None
    own = state.get("common_step", state.get("step")) if isinstance(state, dict) else None
    if isinstance(own, int | float | np.ndarray):
        return int(np.ravel(own)[0])
    return next(filter(None, map(_adams_step, state.values() if isinstance(state, dict) else state)), None)
