"""Reads the files of a Hugging Face folder or Hub model.

This is the part of transformers' `from_pretrained` that handles files. `pretrained.py` and `towers.py` say how the
contents map to an mxla model. Here a *tensor* is what the files hold, and a *weight* is an mxla parameter, which is
joined from one or more tensors.

Only JSON and safetensors are read. No pickle is loaded, and none of the model's own code is run.
"""

import contextlib
import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mxla.checkpoint.source import Weight
from mxla.config.model import ModelConfig
from mxla.data.hub import download
from mxla.data.tokenizers.loading import TOKENIZER_FILES
from mxla.errors import InputError
from mxla.formats.huggingface.dequantizing import Dequantizer
from mxla.formats.huggingface.tensors import DTYPES, Tensor, tensors_in, with_separate_experts
from mxla.formats.huggingface.weight_transforms import Transform

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
# What a multimodal model's processor reads.
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_MODELOPT = "hf_quant_config.json"
_SMALL_FILES = ("config.json", "generation_config.json", *PROCESSOR_FILES, _MODELOPT, INDEX_FILE)


class WeightSource(NamedTuple):
    """How one mxla weight is built from saved tensors."""

    shape: tuple[int, ...]  # The weight's shape in mxla.
    transform: Transform  # Joins the tensors into the weight.
    tensor_names: list[str]


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} holds no JSON object.")
    return value


def fetch_small_files(name: str, revision: str | None = None) -> Path:
    """Downloads all but the weights of a model or an adapter on the Hub. The folder is named after the commit."""
    return download(name, [*_SMALL_FILES, ADAPTER, *TOKENIZER_FILES], revision)


def has_weights(path: Path) -> bool:
    """Whether a local folder holds a whole model's weights, in a format that mxla reads or not."""
    return any(any(path.glob(pattern)) for pattern in ("model*.safetensors*", "pytorch_model*.bin*"))


def refuse_adapter(name: str, path: Path) -> None:
    """Refuses a folder with a PEFT adapter: nothing says whether the weights beside it have it merged in."""
    if not (path / ADAPTER).exists():
        return
    merge = "merge it into its base model with PEFT's merge_and_unload, and give the folder that you save that in"
    if not (path / "config.json").exists():
        raise InputError(f"{name} holds only a PEFT adapter: a whole model is needed here.")
    raise InputError(
        f"{name} holds a PEFT adapter beside its weights, which mxla does not apply: {merge}. "
        f"If you want the weights as they are, give a folder without {ADAPTER}. If it is on the Hub and has no weights "
        "of its own, download it and give that folder."
    )


class Folder:
    """The files of a Hugging Face model. `fields` holds its config.json.

    With `on_hub`, `name` is a Hub id and `path` is from `fetch_small_files`. The weights are then fetched when they are
    needed. A folder with a PEFT adapter is refused. `quantization_config` is left out of `fields`, since the tensors
    are dequantized as they are read.
    """

    def __init__(self, name: str, path: Path, *, on_hub: bool = False) -> None:
        self.name = name
        self._remote = on_hub
        self.path = path
        refuse_adapter(name, self.path)
        self.fields = read_json(self.path / "config.json")
        with self.reading_config():
            text = self.fields.get("text_config")
            inner = text.pop("quantization_config", None) if isinstance(text, dict) else None
            quantization = self.fields.pop("quantization_config", None) or inner
            if not quantization and (modelopt := self.optional_json(_MODELOPT).get("quantization")):
                quantization = {"quant_method": "modelopt", **modelopt}
            self._dequantizer = Dequantizer(quantization) if quantization else None

    def optional_json(self, name: str) -> dict[str, Any]:
        """Returns the contents of a JSON file in the folder, or an empty dictionary if there is none."""
        return read_json(self.path / name) if (self.path / name).exists() else {}

    @contextlib.contextmanager
    def reading_config(self) -> Iterator[None]:
        """Reports an error that malformed fields cause within the block as a fault of config.json."""
        try:
            yield
        except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise InputError(f"The config.json of {self.name}: {error}") from None

    @functools.cached_property
    def index(self) -> dict[str, str]:
        """The file name of each tensor of a sharded model. It is empty if the weights are in a single file."""
        if (self.path / SINGLE_FILE).exists() or not (self.path / INDEX_FILE).exists():
            return {}
        weight_map = read_json(self.path / INDEX_FILE).get("weight_map")
        is_table = isinstance(weight_map, dict) and all(Path(str(file)).name == file for file in weight_map.values())
        if not (weight_map and is_table):
            raise InputError(f"{self.path / INDEX_FILE} needs a weight_map that names files in its own folder.")
        return weight_map

    def _files(self) -> list[str]:
        """Returns the names of the safetensors files, after downloading them if the model is on the Hub."""
        names = sorted(set(self.index.values())) or [SINGLE_FILE]
        if self._remote:
            # The Hub's cache names a snapshot's folder by its commit, so the weights match the files fetched before.
            download(self.name, names, revision=self.path.name)
        for name in names:
            if not (self.path / name).exists():
                message = f"{self.name} has no {name}."
                if name == SINGLE_FILE:
                    message += (
                        " Pickled weights (.bin, .pt) are never loaded: save them with transformers' save_pretrained."
                    )
                raise InputError(message)
        return names

    @functools.cached_property
    def saved(self) -> dict[str, Tensor]:
        """All tensors by their names in the files, dequantized, without the empty ones. No values are read yet."""
        tensors: dict[str, Tensor] = {}
        files: dict[str, str] = {}
        for file in self._files():
            for tensor in tensors_in(self.path / file):
                if files.setdefault(tensor.name, file) != file:
                    raise InputError(f"{self.name} holds {tensor.name} twice: in {files[tensor.name]} and {file}.")
                if 0 not in tensor.shape:
                    tensors[tensor.name] = tensor
        return self._dequantizer(tensors) if self._dequantizer else tensors

    def tensors(self, canonical_name: Callable[[str], str | None]) -> dict[str, Tensor]:
        """Returns the saved tensors under the names that `canonical_name` gives.

        It maps a name in the file to the one that the architecture's table uses, or to None for a tensor to leave out.
        """
        tensors: dict[str, Tensor] = {}
        for name, tensor in self.saved.items():
            if key := canonical_name(name):
                if key in tensors:
                    raise InputError(f"{self.name} holds {key} twice: as {tensors[key].name} and as {name}.")
                tensors[key] = tensor
        return tensors

    @property
    def fingerprint(self) -> int:
        """A checksum that tells models apart without reading them whole: of 64 evenly spaced 4 KiB pages per file."""
        pages = []
        for name in self._files():
            content = np.memmap(self.path / name, np.uint8, "r")
            starts = [page * len(content) // 64 for page in range(64)]
            pages += [content[start : start + 4096].tobytes() for start in starts]
        return zlib.crc32(b"".join(pages))

    def weights(
        self,
        sources: Mapping[str, WeightSource],
        tensors: Mapping[str, Tensor],
        model: ModelConfig,
    ) -> dict[str, Weight]:
        """Returns mxla's weights, each of which is joined from the saved tensors when it is read.

        `sources` has an entry for each weight. Every tensor that it names must be in `tensors` with the right shape,
        and none may be left over.
        """
        wanted = {}
        for shape, transform, names in sources.values():
            parts = transform.split(np.empty(shape, []), model)  # An empty dtype gives the shapes without any memory.
            for name, part in zip(names, parts, strict=True):
                wanted[name] = part.shape
        if any(name.endswith("experts.down_proj") and name not in wanted for name in tensors):
            tensors = with_separate_experts(dict(tensors))
            if not any(name.endswith("experts.0.down_proj.weight") for name in wanted):
                raise InputError(f"{self.name} holds its experts fused: save it with save_original_format=True.")
        self._refuse_tensors("lacks", [name for name in wanted if name not in tensors])
        self._refuse_tensors("has no use for", [tensor.name for name, tensor in tensors.items() if name not in wanted])
        for name, tensor in tensors.items():
            if tensor.dtype not in DTYPES:
                raise InputError(f"{self.name} holds {tensor.name} as {tensor.dtype}: give the unquantized model.")
            if tensor.shape != wanted[name]:
                raise InputError(
                    f"{self.name} holds {tensor.name} with the shape {tensor.shape}, "
                    f"but its config.json means {wanted[name]}."
                )

        def read(transform: Transform, names: Sequence[str]) -> np.ndarray:
            return transform.join([tensors[name].read() for name in names], model)

        return {
            name: Weight(shape, functools.partial(read, transform, names))
            for name, (shape, transform, names) in sources.items()
        }

    def _refuse_tensors(self, how: str, names: Sequence[str]) -> None:
        """Raises an error that lists the first few of these tensors, if there are any. `how` is the message's verb."""
        if names:
            noun = "tensors" if len(names) > 1 else "tensor"
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            raise InputError(
                f"{self.name} {how} the {noun} {', '.join(names[:4])}{more}: "
                "its weights and its config.json do not belong together."
            )
