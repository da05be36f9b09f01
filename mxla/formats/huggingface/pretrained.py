"""Opens a Hugging Face folder or Hub name as a `SavedModel`: mxla's counterpart of `from_pretrained`.

`SavedModel` is the interface through which every command reads a model, whatever its format. config.json becomes mxla's
settings at once, and each weight is read and converted only on demand. An *architecture* here is the table that maps
one transformers class to mxla's settings and weight names.
"""

import functools
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from mxla.checkpoint.source import ExportMetadata, Weight, Weights, weight_shapes
from mxla.config import Config
from mxla.config.training import TrainConfig
from mxla.data.tokenizers.loading import has_tokenizer, load_tokenizer
from mxla.errors import InputError
from mxla.formats.huggingface.architecture_table import MODEL_TYPE_ALIASES
from mxla.formats.huggingface.configs import find_architecture, read_model
from mxla.formats.huggingface.folder import Folder, WeightSource
from mxla.formats.huggingface.llava import read_llava
from mxla.formats.huggingface.original import describe
from mxla.formats.huggingface.tensors import DTYPES, Tensor
from mxla.formats.huggingface.wrappers import WRAPPERS, text_fields, unwrapped_name

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_log = logging.getLogger(__name__)


class Pretrained:
    """A Hugging Face model as a `SavedModel`. With `on_hub`, `name` is a Hub id, as for `Folder`.

    `config` states only the model's settings, a default `train.seq_len` and the tokenizer, if the folder has one.
    Opening raises `InputError` if config.json names a class or a feature that mxla does not support. With
    `config_only`, no file of weights is opened or fetched, and `export_metadata` has only the context length.
    """

    progress = None  # The format holds no training state.

    def __init__(self, name: str, path: Path, *, on_hub: bool = False, config_only: bool = False) -> None:
        folder = Folder(name, path, on_hub=on_hub)
        self.name = name
        self.revision = path.name if on_hub else None  # The Hub's commit.
        self.path = self._tokenizer_folder = folder.path
        self._folder = folder
        self._config_only = config_only
        self._fields = folder.fields  # The content of config.json.
        self._is_wrapper = str(self._fields.get("model_type")) in WRAPPERS

        def tensor_names() -> Collection[str]:
            return folder.index if folder.index or config_only else folder.saved

        names = tensor_names() if self._is_wrapper and "tie_word_embeddings" not in self._fields else ()
        with folder.reading_config():
            if self._is_wrapper:
                self._fields = text_fields(self._fields, names)
            if self._fields.get("model_type") == "llava":
                self._architecture, model, self._fields = read_llava(folder)
            else:
                self._architecture = find_architecture(self._fields)
                model = read_model(self._fields, self._architecture)
            length_field = self._architecture.max_length_field
            self._max_length = int(self._fields.get(length_field.name, length_field.default))
        # transformers keeps the field for multi-token prediction when it saves a model, but drops those weights.
        first_of_mtp = f"model.layers.{model.layers}.enorm.weight"
        if model.mtp_layers and tensor_names() and first_of_mtp not in map(self._canonical_name, tensor_names()):
            model = model.model_copy(update={"mtp_layers": 0})
        if self._fields.get("auto_map"):
            _log.warning(
                "%s names code of its own, which is not run: it is read as %s", name, self._architecture.class_name
            )
        is_t5 = bool(model.encoder)
        # The default `train.seq_len`. In a T5 it is the length of the decoder's sequence.
        seq_len = min(self._max_length, 128 if is_t5 else TrainConfig().seq_len)
        # `masked` models are BERT and T5. Only their tensors show which heads they have, and whether those are tied.
        self.config = Config.from_settings(
            {"model": model.model_dump(), "train.seq_len": seq_len},
            {"model": self._architecture.settings_from_tensors(self._tensors)}
            if model.masked and not config_only
            else {},
            {"data.tokenizer": name} if has_tokenizer(self.path) else {},
        )

    @functools.cached_property
    def tokenizer(self) -> dict[str, Any] | None:
        """The tokenizer's description, a JSON object from which it is rebuilt, or None if the folder has none."""
        data = self.config.override({"data.tokenizer": self._tokenizer_folder}).data
        return load_tokenizer(data).description if has_tokenizer(self._tokenizer_folder) else None

    @functools.cached_property
    def export_metadata(self) -> ExportMetadata:
        """What a later export keeps of this folder. The dtype is that of its largest tensor."""
        if self._config_only:
            return ExportMetadata(context=self._max_length)
        ids = {name: self._fields.get(name) for name in TOKEN_IDS}
        generation = self._folder.optional_json("generation_config.json")
        largest = max(self._tensors.values(), key=lambda tensor: np.prod(tensor.shape))
        model_type = self._fields["model_type"]
        return ExportMetadata(
            family=MODEL_TYPE_ALIASES.get(model_type, model_type),  # Checkpoints store it under this key.
            context=self._max_length,
            dtype=DTYPES.get(largest.dtype, "bfloat16"),
            token_ids=ids,
            generation={name: value for name, value in (ids | generation).items() if value is not None},
            original=describe(self._folder) if self._is_wrapper or self.unused_tensors() else {},
        )

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return self._folder.tensors(self._canonical_name)

    def _is_unused(self, name: str) -> bool:
        return unwrapped_name(name) is None if self._is_wrapper else name.startswith(self._architecture.passed_on)

    def _canonical_name(self, name: str) -> str | None:
        if self._is_unused(name):
            return None
        return self._architecture.canonical_name(unwrapped_name(name) or name if self._is_wrapper else name)

    def unused_tensors(self) -> Weights:
        """Returns the tensors that are no part of the text model, by their names in the files."""

        def read(tensor: Tensor) -> np.ndarray:
            return tensor.read().astype("bfloat16") if tensor.dtype == "BF16" else tensor.read()

        tensors = {name: tensor for name, tensor in self._folder.saved.items() if self._is_unused(name)}
        if odd := [name for name in tensors if not re.fullmatch(r"\w+(\.\w+)*", name, re.ASCII)]:
            raise InputError(f"{self.name} holds a tensor named {odd[0]!r}, which is no name of a module's weight.")
        return {name: Weight(tensor.shape, functools.partial(read, tensor)) for name, tensor in tensors.items()}

    @property
    def fingerprint(self) -> int:
        """A number that tells two saved models apart without reading all their weights."""
        return self._folder.fingerprint

    def weights(self) -> Weights:
        """Returns the weights under mxla's names, to be read on demand.

        If a BERT was saved without its masked-LM head, the head's weights are left out. Any other tensor that is
        missing, left over or of the wrong shape raises `InputError`.
        """
        model = self.config.model
        tensors = self._without_copies(dict(self._tensors))
        lacks_head = model.bert and not any(name.startswith("cls.predictions.") for name in tensors)
        sources = {}
        for name, shape in weight_shapes(model).items():
            transform, hf_names = self._architecture.transform_and_names(name, model)
            if not (lacks_head and hf_names[0].startswith("cls.predictions.")):
                sources[name] = WeightSource(shape, transform, hf_names)
        # `Folder.weights` refuses a tensor that no weight uses, and only the sentence-order head uses BERT's pooler.
        if model.bert and not model.bert.sentence_order:
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("bert.pooler.")}
        return self._folder.weights(sources, tensors, model)

    def _without_copies(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Keeps each tied tensor once, under its original's name, and refuses copies that differ.

        A file may hold a tied tensor under any or all of its names.
        """
        for copy, original in self._architecture.tied_copies(self.config.model).items():
            if tensor := tensors.pop(copy, None):
                first = tensors.setdefault(original, tensor)
                if first is not tensor and not np.array_equal(first.read(), tensor.read()):
                    raise InputError(
                        f"{self.name} has tie_word_embeddings, but its {copy} differs from {original}: set it to false."
                    )
        return tensors
