"""A Hugging Face folder or Hub name. Only JSON and safetensors are read: no pickle, and none of its code."""

import contextlib
import functools
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from mxla.checkpoint.source import Weight
from mxla.config.model import ModelConfig
from mxla.data.hub import download
from mxla.data.tokenizers.loading import TOKENIZER_FILES
from mxla.errors import InputError
from mxla.formats.huggingface.weight_transforms import Same

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
DTYPES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SMALL_FILES = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json", INDEX)


class Tensor(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    scales: "tuple[Tensor, tuple[int, int]] | None" = None  # Of FP8: one for each block of this size.

    def read(self) -> np.ndarray:
        """Opens the file afresh, so that its mapped pages are released with the tensor."""
        if self.scales is None:
            with _opened(self.file) as file:
                return file.get_tensor(self.name)
        # The library's NumPy reader has no FP8, so the bytes are read where its checked header puts them.
        with self.file.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            values = np.fromfile(
                file, jnp.float8_e4m3fn, math.prod(self.shape), offset=header[self.name]["data_offsets"][0]
            )
        scales, (rows, columns) = self.scales
        spread = scales.read().astype(np.float32).repeat(rows, axis=0).repeat(columns, axis=1)
        return values.reshape(self.shape).astype(np.float32) * spread[: self.shape[0], : self.shape[1]]


def _fp8_block(fields: dict[str, Any]) -> tuple[int, int] | None:
    """Takes DeepSeek's quantization out of the fields. Any other stays, and is refused."""
    match fields.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            del fields["quantization_config"]
            return rows, columns
    return None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Is it cut short, or a Git LFS pointer? Fetch it again."
        ) from None


def _json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} holds no JSON object.")
    return value


def refuse_adapter(name: str, path: Path) -> None:
    """Nothing in a folder says whether the weights beside a PEFT adapter have it merged already."""
    if not (path / ADAPTER).exists():
        return
    merge = "merge it into its base model with PEFT's merge_and_unload, and give the folder that you save that in"
    if not (path / "config.json").exists():
        raise InputError(f"{name} holds only a PEFT adapter: {merge}.")
    raise InputError(
        f"{name} holds a PEFT adapter beside its weights, which mxla does not apply: {merge}. "
        f"If you want the weights as they are, give a folder without {ADAPTER}."
    )


class Folder:
    """A Hub model's weights are fetched only when they are needed."""

    def __init__(self, name: str, path: Path | None) -> None:
        self.name, self._remote = name, path is None
        self.path = path or download(name, [*_SMALL_FILES, ADAPTER, *TOKENIZER_FILES])
        refuse_adapter(name, self.path)
        self.fields = _json(self.path / "config.json")
        self._block = _fp8_block(self.fields)

    def optional(self, name: str) -> dict[str, Any]:
        return _json(self.path / name) if (self.path / name).exists() else {}

    @contextlib.contextmanager
    def reading_config(self) -> Iterator[None]:
        try:
            yield
        except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise InputError(f"The config.json of {self.name}: {error}") from None

    @functools.cached_property
    def index(self) -> dict[str, str]:
        if (self.path / SINGLE).exists() or not (self.path / INDEX).exists():
            return {}
        shards = _json(self.path / INDEX).get("weight_map")
        if not (shards and isinstance(shards, dict) and all(Path(str(x)).name == x for x in shards.values())):
            raise InputError(f"{self.path / INDEX} needs a weight_map that names files in its own folder.")
        return shards

    def _files(self) -> list[str]:
        names = sorted(set(self.index.values())) or [SINGLE]
        if self._remote:
            download(self.name, names, revision=self.path.name)
        for name in names:
            if not (self.path / name).exists():
                raise InputError(
                    f"{self.name} has no {name}."
                    + " Pickled weights (.bin, .pt) are never loaded: save them with transformers' save_pretrained."
                    * (name == SINGLE)
                )
        return names

    def tensors(self, spelling: Callable[[str], str | None]) -> dict[str, Tensor]:
        """By their names as `spelling` gives them. None is for one that is known to be of no use."""
        tensors: dict[str, Tensor] = {}
        for path in map(self.path.joinpath, self._files()):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if (whole := spelling(name)) in tensors:
                        raise InputError(
                            f"{self.name} holds {whole} twice: in {tensors[whole].file.name} and {path.name}."
                        )
                    part = file.get_slice(name)
                    if whole and 0 not in part.get_shape():
                        tensors[whole] = Tensor(path, name, tuple(part.get_shape()), part.get_dtype())
        for name, tensor in list(tensors.items()):
            if self._block and tensor.dtype == "F8_E4M3":
                scales = tensors.pop(f"{name}_scale_inv", None)
                blocks = tuple(-(-size // block) for size, block in zip(tensor.shape, self._block, strict=False))
                if scales is None or scales.shape != blocks or scales.dtype not in DTYPES:
                    raise InputError(f"{self.name} needs {name}_scale_inv, with the shape {blocks}.")
                tensors[name] = tensor._replace(scales=(scales, self._block))
        return tensors

    @property
    def fingerprint(self) -> int:
        """Of 64 pages of each file."""
        contents = (np.memmap(self.path / name, np.uint8, "r") for name in self._files())
        return zlib.crc32(b"".join(x[n * len(x) // 64 :][:4096].tobytes() for x in contents for n in range(64)))

    def weights(
        self,
        forms: Mapping[str, tuple[tuple[int, ...], Same, list[str]]],
        tensors: Mapping[str, Tensor],
        model: ModelConfig,
    ) -> dict[str, Weight]:
        """`forms` has each weight's shape, form and tensors. All of those must be there, fit and be used."""
        wanted = {
            name: part.shape
            for shape, form, names in forms.values()
            for name, part in zip(names, form.split(np.empty(shape, []), model), strict=True)  # Elements of no bytes.
        }
        if any(name.endswith("experts.down_proj") for name in tensors):
            raise InputError(f"{self.name} holds its experts fused: save it with save_original_format=True.")
        self._refuse("lacks", [name for name in wanted if name not in tensors])
        self._refuse("has no use for", [tensor.name for name, tensor in tensors.items() if name not in wanted])
        for name, tensor in tensors.items():
            if tensor.dtype not in DTYPES and not tensor.scales:
                raise InputError(f"{self.name} holds {tensor.name} as {tensor.dtype}: give the unquantized model.")
            if tensor.shape != wanted[name]:
                raise InputError(
                    f"{self.name} holds {tensor.name} with the shape {tensor.shape}, "
                    f"but its config.json means {wanted[name]}."
                )

        def read(form: Same, names: Sequence[str]) -> np.ndarray:
            return form.join([tensors[name].read() for name in names], model)

        return {
            name: Weight(shape, functools.partial(read, form, names)) for name, (shape, form, names) in forms.items()
        }

    def _refuse(self, how: str, names: Sequence[str]) -> None:
        if names:
            more = f" and {len(names) - 4} more" * (len(names) > 4)
            raise InputError(
                f"{self.name} {how} the tensor{'s' * (len(names) > 1)} {', '.join(names[:4])}{more}: "
                "its weights and its config.json do not belong together."
            )
