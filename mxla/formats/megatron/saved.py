"""Opens a Megatron `torch_dist` checkpoint as a `SavedModel`: its settings, its weights and Adam's state.

`SavedModel` is the interface through which every command reads a model, whatever its format. The saved `args` become
mxla's settings, and each tensor is read and converted only on demand. A *key* is Megatron's name of a tensor, and a
weight's *name* is mxla's.
"""

import contextlib
import functools
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mxla.checkpoint.megatron_folders import METADATA
from mxla.checkpoint.pieces import Box, whole
from mxla.checkpoint.source import ExportMetadata, Progress, Weight, Weights, weight_shapes
from mxla.config import Config
from mxla.config.training import TrainConfig
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.errors import InputError
from mxla.formats.megatron.buckets import UnreadableError
from mxla.formats.megatron.flags import Arguments
from mxla.formats.megatron.model import model_refusals, model_settings
from mxla.formats.megatron.optimizer_state import OptimizerState, Reader
from mxla.formats.megatron.rules import naming_flags
from mxla.formats.megatron.run_config import MODEL_KINDS, RUN_CONFIG, read_run_config, settings_beyond_arguments
from mxla.formats.megatron.saved_values import checked_values
from mxla.formats.megatron.shards import Shards, latest
from mxla.formats.megatron.tensors import ROUTER_BIAS, Location, MegatronTensor
from mxla.formats.megatron.tokenizers import stored_tokenizer_settings, tokenizer_file

_EMBEDDING = "embedding.word_embeddings.weight"


@contextlib.contextmanager
def _naming(origin: Path) -> Iterator[None]:
    """Begins an `InputError` from the `with` block with the path whose values it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _weight(shape: tuple[int, ...], read_box: Callable[[Box], np.ndarray]) -> Weight:
    return Weight(shape, functools.partial(read_box, whole(shape)), read_box)


class _LazyArray:
    """A float32 array that reads a box of its weight each time that it is indexed."""

    dtype = np.dtype(np.float32)

    def __init__(self, weight: Weight) -> None:
        self.shape = weight.shape
        self._weight = weight

    def __getitem__(self, box: Any) -> np.ndarray:
        assert self._weight.read_box is not None
        return self._weight.read_box(box)


class MegatronCheckpoint:
    """A decoder's checkpoint. `folder` is one iteration, or a `--save` folder whose latest one is taken.

    `common` holds all that is not sharded, and `saved_arguments` the `args` that Megatron saved, or that Bridge's
    run_config.yaml stands for. `config` takes only the model, the sequence length and a stored tokenizer from those.
    Opening raises `InputError` for a BERT, a T5, or a model with flags that mxla does not support.
    """

    def __init__(self, folder: Path) -> None:
        self.path = latest(folder)
        self._shards = Shards(self.path)
        self.common = self._shards.common()
        # The unpickler builds no Namespace, but a stand-in whose `fields` are its attributes.
        self.saved_arguments: dict[str, Any] = getattr(self.common.get("args"), "fields", {})
        self.is_from_bridge = not self.saved_arguments
        if self.saved_arguments:
            with _naming(self.path):
                self.saved_arguments = checked_values(self.saved_arguments, MODEL_KINDS)
            beyond_flags = settings_beyond_arguments(self.path, self.saved_arguments)
        elif (self.path / RUN_CONFIG).exists():
            self.saved_arguments, beyond_flags = read_run_config(self.path)
        else:
            raise InputError(f"{self.path} lacks the arguments that Megatron-LM saves, and Bridge's {RUN_CONFIG}.")
        if _EMBEDDING not in self._shards.shapes:
            raise InputError(f"{self.path} lacks {_EMBEDDING}, which Megatron saves with a decoder.")
        if any(name.startswith(("lm_head.", "encoder.")) for name in self._shards.shapes):
            raise InputError(f"{self.path} holds a BERT or a T5. Of Megatron's checkpoints, only a decoder's is read.")
        args = Arguments()
        self._args = args
        # The kinds are those of flags.tsv. "architecture" holds the model flags that mxla refuses.
        args.copy_from_checkpoint(self.saved_arguments, kinds=(*MODEL_KINDS, "architecture"))
        if refused := args.refusals() | model_refusals(args):
            listed = "".join(f"\n  {flag}: {why}" for flag, why in refused.items())
            raise InputError(f"{self.path} was trained with flags that are unsupported:{listed}")
        # These are copied after the refusals, so that an unsupported data or precision flag does not bar the weights.
        args.copy_from_checkpoint(self.saved_arguments, kinds=("data", "precision"))
        # A Mamba model names its last norm `final_norm`, where a GPT has `final_layernorm`.
        args.is_hybrid_model = args.is_hybrid_model or "decoder.final_norm.weight" in self._shards.shapes
        self._tokenizer_settings = stored_tokenizer_settings(self.path, args)
        sizes = {"model.vocab_size": self._shards.shapes[_EMBEDDING][0]}
        sizes["train.seq_len"] = args.seq_length or min(self.export_metadata.context, TrainConfig().seq_len)
        if args.num_experts:  # Up to 0.12, the router had no bias even in a model with biases.
            sizes["model.moe.logit_bias"] = any(key.endswith(ROUTER_BIAS) for key in self._shards.shapes)
        # An error about a setting also names Megatron's flag for it.
        with _naming(self.path / RUN_CONFIG if self.is_from_bridge else self.path), naming_flags():
            self.config = Config.from_settings(model_settings(args), beyond_flags, sizes, self._tokenizer_settings)

    @functools.cached_property
    def tokenizer(self) -> dict[str, Any] | None:
        """The tokenizer's description, a JSON object from which it is rebuilt, or None without a tokenizer."""
        return load_tokenizer(self.config.data).description if self._tokenizer_settings else None

    @property
    def original_tokenizer(self) -> str | None:
        """The tokenizer's path or name on the machine that wrote the checkpoint, if it had one."""
        return tokenizer_file(self._args)

    @property
    def export_metadata(self) -> ExportMetadata:
        """What a later export keeps of this checkpoint: its maximum sequence length (`context`) and its dtype."""
        args = self._args
        if args.bf16:
            dtype = "bfloat16"
        elif args.fp16:
            dtype = "float16"
        else:
            dtype = "float32"
        return ExportMetadata(context=args.max_position_embeddings or args.seq_length or 1, dtype=dtype)

    @property
    def fingerprint(self) -> int:
        """A checksum of the metadata file, which holds a random id for each save."""
        return zlib.crc32((self.path / METADATA).read_bytes())

    @functools.cached_property
    def _tensors(self) -> dict[str, MegatronTensor]:
        """For each of mxla's weight names, where Megatron stores that weight and how it is converted."""
        model = self.config.model
        return {name: MegatronTensor(name, shape, model) for name, shape in weight_shapes(model).items()}

    def _location(self, name: str) -> Location | None:
        """Returns where the checkpoint holds this weight, or None if it lacks it."""
        tensor = self._tensors[name]
        # Megatron stores a tensor for each layer or, if all layers are alike, one that is stacked over them.
        candidates = [*tensor.locations(stacked=False), *tensor.locations(stacked=True)]
        return next((each for each in candidates if all(key in self._shards.shapes for key in each.keys)), None)

    @functools.cached_property
    def _locations(self) -> dict[str, Location]:
        """Where each weight is stored, by mxla's name. Refuses tensors that are missing, misshapen or left over."""
        locations = {}
        for name, tensor in self._tensors.items():
            location = self._location(name)
            if location is None:
                raise InputError(f"{self.path} lacks {tensor.locations(stacked=False)[0].keys[0]}.")
            layer_axis = () if location.layer is None else (self.config.model.layers,)
            actual = [self._shards.shapes[key] for key in location.keys]
            expected = [layer_axis + shape for shape in tensor.shapes]
            if actual != expected:
                raise InputError(
                    f"{self.path} holds {location.keys[0]} with the shape {actual[0]}, but its arguments mean "
                    f"{expected[0]}."
                )
            locations[name] = location
        if unused := sorted(self._weight_keys - {key for location in locations.values() for key in location.keys}):
            raise InputError(
                f"{self.path} holds {', '.join(unused[:3])}, for which the model of its arguments has no place."
            )
        return locations

    def _converted(self, readers: Mapping[str, Reader]) -> dict[str, Weight]:
        """Turns readers of Megatron's tensors, by a weight's key, into weights of mxla's names and shapes."""

        def read_box(name: str, box: Box) -> np.ndarray:
            keys, layer = self._locations[name]

            def read(part: int, stored_box: Box) -> np.ndarray:
                if layer is None:
                    return readers[keys[part]](stored_box)
                return readers[keys[part]]((slice(layer, layer + 1), *stored_box))[0]

            return self._tensors[name].read_box(box, read)

        return {
            name: _weight(self._tensors[name].shape, functools.partial(read_box, name))
            for name, location in self._locations.items()
            if all(key in readers for key in location.keys)
        }

    @property
    def _weight_keys(self) -> set[str]:
        """The keys of all tensors but the optimizer's state and Transformer Engine's `_extra_state` entries."""
        return {key for key in self._shards.shapes if not re.match(r"(chained_\d+\.)*optimizer\.|.*_extra_state", key)}

    @functools.cached_property
    def _optimizer(self) -> OptimizerState:
        # The expert bias of an MoE router is updated without gradients, so the optimizer has no state for it.
        parameters = {key for key in self._weight_keys if not key.endswith("router.expert_bias")}
        try:
            return OptimizerState(self._shards, parameters)
        except UnreadableError as error:
            raise self._no_moments(str(error), can_save_again=True) from None

    def unused_tensors(self) -> Weights:
        """Returns nothing: all of a Megatron checkpoint belongs to its model."""
        return {}

    def weights(self) -> Weights:
        """Returns the weights under mxla's names, and refuses tensors that are missing or left over."""
        readers = {key: functools.partial(self._shards.read, key) for key in self._weight_keys}
        return self._with_offsets(self._converted(readers))

    def _with_offsets(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        """Turns Megatron's weights into mxla's where they differ by a constant, which their moments do not."""

        def read(name: str, box: Box) -> np.ndarray:
            return _LazyArray(weights[name])[box] + self._tensors[name].offset

        shifted = [name for name in weights if self._tensors[name].offset]
        return weights | {name: _weight(weights[name].shape, functools.partial(read, name)) for name in shifted}

    def _master_weights(self) -> Weights:
        """Returns the optimizer's float32 copy of each weight that has one, and the others as they are."""
        weights = self.weights()
        masters = self._with_offsets(self._converted(self._optimizer.readers("param")))

        def checked(name: str, box: Box) -> np.ndarray:
            """Megatron 0.16 can misplace the state when it saves by parameter. FP8's rounding is within this bound."""
            master, weight = (_LazyArray(each[name])[box] for each in (masters, weights))
            if np.linalg.norm(master - weight) > 0.1 * np.linalg.norm(weight):
                raise self._no_moments(
                    f"is damaged: the master weights of {name} differ from the weights", can_save_again=False
                )
            return master

        result = dict(weights)
        for name, master in masters.items():
            # Those in buckets are found by their values, and checked as they are read.
            is_checked = self._locations[name].keys[0] in self._optimizer.in_buckets
            result[name] = master if is_checked else _weight(master.shape, functools.partial(checked, name))
        return result

    @property
    def progress(self) -> Progress | None:
        """The training state, or None for a `release` checkpoint or one that has taken no step.

        It holds the functions that read the master weights and Adam's moments, and reads neither yet. The one for the
        moments raises `InputError` unless the checkpoint holds them in a form that can be read.
        """
        step = self.common.get("iteration")
        if self.path.name == "release" or not isinstance(step, int) or not step:
            return None
        samples = self.saved_arguments.get("consumed_train_samples")
        if samples is None:
            raise InputError(f"{self.path} does not say how many samples it has read: it lacks its train_state.pt.")
        return Progress(step, samples, self._master_weights, self._moments)

    def _moments(self) -> dict[str, Any]:
        """Returns Adam's state under the names that mxla's checkpoints use, or refuses if it cannot be read.

        `count` is the step, and `mu.NAME` and `nu.NAME` are the first and the second moment of the weight NAME.
        A weight under Muon has only the first.
        """
        first = self._converted(self._optimizer.readers("exp_avg"))
        second = self._converted(self._optimizer.readers("exp_avg_sq"))
        trained = {name for name in self._tensors if not name.endswith("router_bias")}
        under_muon = self._optimizer.under_muon if "muon" in str(self.saved_arguments.get("optimizer")) else set()
        under_adam = {name for name in trained if self._locations[name].keys[0] not in under_muon}
        if first.keys() != trained or second.keys() != under_adam:
            if any("optimizer." in key for key in self._shards.shapes):
                raise self._no_moments("holds Adam's state in a form that mxla cannot read", can_save_again=True)
            raise self._no_moments("holds no state of the optimizer", can_save_again=False)
        step = self._optimizer.adam_step(self.common) or self.common["iteration"]
        arrays: dict[str, Any] = {"count": np.array(step, np.int32)}
        arrays |= {f"mu.{name}": _LazyArray(moment) for name, moment in first.items()}
        arrays |= {f"nu.{name}": _LazyArray(moment) for name, moment in second.items()}
        return arrays

    def _no_moments(self, fault: str, *, can_save_again: bool) -> InputError:
        remedy = "Go on"
        if can_save_again:
            remedy = "Have Megatron save it once more with --dist-ckpt-optim-fully-reshardable, or go on"
        return InputError(
            f"{self.path} {fault}. {remedy} with a fresh optimizer: --no-load-optim, which also starts the "
            "schedule again (for `mxla train`, checkpoint.take_over=position)."
        )
