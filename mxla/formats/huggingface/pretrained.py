"""Opens a Hugging Face folder or Hub name as a model."""

import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from mxla.checkpoint.source import ExportMetadata, Weights, weight_shapes
from mxla.config import Config
from mxla.config.training import TrainConfig
from mxla.data.tokenizers.loading import has_tokenizer, load_tokenizer
from mxla.errors import InputError
from mxla.formats.huggingface.configs import family_of, read_model
from mxla.formats.huggingface.folder import DTYPES, Folder, Tensor
from mxla.formats.huggingface.llava import read_llava

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_log = logging.getLogger(__name__)


class Pretrained:
    progress = None

    def __init__(self, name: str, path: Path | None) -> None:
        self._folder = folder = Folder(name, path)
        self.name, self.path, self._fields = name, folder.path, folder.fields
        with folder.reading_config():
            if self._fields.get("model_type") == "llava":
                self._family, model, self._fields = read_llava(folder)
            else:
                self._family = family_of(self._fields)
                model = read_model(self._fields, self._family)
            self._context = int(self._fields.get(*self._family.context))
        if model.mtp_layers and f"model.layers.{model.layers}.enorm.weight" not in (folder.index or self._tensors):
            model = model.model_copy(update={"mtp_layers": 0})  # transformers keeps the field, and drops the weights.
        if self._fields.get("auto_map"):
            _log.warning(
                "%s names code of its own, which is not run: it is read as %s", name, self._family.architecture
            )
        length = min(self._context, 128 if model.encoder else TrainConfig().seq_len)
        self.config = Config.from_settings(
            {"model": model.model_dump(), "train.seq_len": length},
            {"model": self._family.told_by(self._tensors)} if model.masked else {},
            {"data.tokenizer": name} if has_tokenizer(self.path) else {},
        )

    @functools.cached_property
    def tokenizer(self) -> dict[str, Any] | None:
        data = self.config.override({"data.tokenizer": self.path}).data
        return load_tokenizer(data).description if has_tokenizer(self.path) else None

    @functools.cached_property
    def published(self) -> ExportMetadata:
        ids = {name: self._fields.get(name) for name in TOKEN_IDS}
        generation = self._folder.optional("generation_config.json")
        largest = max(self._tensors.values(), key=lambda tensor: np.prod(tensor.shape))
        return ExportMetadata(
            family=self._fields["model_type"],
            context=self._context,
            dtype=DTYPES.get(largest.dtype, "bfloat16"),
            token_ids=ids,
            generation={name: value for name, value in (ids | generation).items() if value is not None},
        )

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return self._folder.tensors(self._family.spelling)

    @property
    def fingerprint(self) -> int:
        return self._folder.fingerprint

    def weights(self) -> Weights:
        """A BERT that was saved without its head has none here."""
        model, tensors = self.config.model, self._without_copies(dict(self._tensors))
        forms = {name: (shape, *self._family.form(name, model)) for name, shape in weight_shapes(model).items()}
        if model.bert and not any(name.startswith("cls.predictions.") for name in tensors):
            forms = {name: x for name, x in forms.items() if not x[2][0].startswith("cls.predictions.")}
        if model.bert and not model.bert.sentence_order:
            tensors = {name: x for name, x in tensors.items() if not name.startswith("bert.pooler.")}
        return self._folder.weights(forms, tensors, model)

    def _without_copies(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A tied tensor may be saved under any of its names."""
        for copy, original in self._family.copies(self.config.model).items():
            if tensor := tensors.pop(copy, None):
                first = tensors.setdefault(original, tensor)
                if first is not tensor and not np.array_equal(first.read(), tensor.read()):
                    raise InputError(
                        f"{self.name} has tie_word_embeddings, but its {copy} differs from {original}: set it to false."
                    )
        return tensors
