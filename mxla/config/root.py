"""The whole configuration: presets, YAML files and overrides."""

import difflib
import functools
import os
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
import yaml

from mxla.config.families import NAMES
from mxla.config.machine import ClusterConfig, KernelsConfig, ParallelConfig
from mxla.config.model import ModelConfig
from mxla.config.on_resume import OnResume
from mxla.config.precision import OffloadConfig, PrecisionConfig
from mxla.config.run import CheckpointConfig, DataConfig, EvalConfig, LogConfig
from mxla.config.section import Section
from mxla.config.tables import Table
from mxla.config.training import KEPT, LENGTHS, LoraConfig, OptimizerConfig, TrainConfig
from mxla.errors import InputError

type Overrides = Mapping[str, Any] | Sequence[str]

PRESETS = Path(__file__).parent / "presets"
# Other frameworks' names whose nearest spelling here is another setting.
_ELSEWHERE = {
    "learning_rate": "lr",
    "hidden_size": "width",
    "ffn_hidden_size": "mlp_width",
    "intermediate_size": "mlp_width",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "global_batch_size": "batch_size",
    "num_experts": "experts",
    "r": "rank",
    "target_modules": "targets",
}


class Config(Section):
    """All settings of a run. Frozen: `override` returns a changed copy."""

    model: ModelConfig
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    parallel: Annotated[ParallelConfig, OnResume.FREE] = ParallelConfig()
    cluster: Annotated[ClusterConfig, OnResume.FREE] = ClusterConfig()
    precision: PrecisionConfig = PrecisionConfig()
    offload: Annotated[OffloadConfig, OnResume.FREE] = OffloadConfig()
    kernels: Annotated[KernelsConfig, OnResume.FREE] = KernelsConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: Annotated[EvalConfig, OnResume.FREE] = EvalConfig()
    log: Annotated[LogConfig, OnResume.FREE] = LogConfig()

    @pydantic.model_validator(mode="after")
    def _fits_model(self) -> Self:
        try:
            needs = "model.moe.experts"
            self.parallel._only_with(
                bool(self.model.moe), needs, "expert", "expert_tensor", "dispatcher", "expert_buffer"
            )
            self.kernels._only_with(bool(self.model.moe), needs, "moe")
            self.kernels._only_with("M" in self.model.blocks, "an M in model.pattern", "mamba")
            self.kernels._only_with("*" in self.model.blocks, "a * in model.pattern", "attention")
            self.parallel._only_with("*" in self.model.blocks, "a * in model.pattern", "context_exchange")
        except ValueError as error:
            section = "kernels" if str(error).startswith(tuple(KernelsConfig.model_fields)) else "parallel"
            raise ValueError(f"{section}.{error}") from None
        return self

    @pydantic.model_validator(mode="after")
    def _fits_family(self) -> Self:
        model, family = self.model, self.model.family
        of_packing = ("packing", "pack_tokens", "isolate_documents", "reset_positions", "mask_end_loss")
        rules: list[tuple[str, bool, str, Sequence[str]]] = [
            ("data", family in ("decoder", "vision"), "a decoder or a vision-language model", of_packing),
            ("data", not model.masked, "a model that reads from left to right", ("add_start", "add_end")),
            ("data", not (model.retro or model.vision), "a decoder, BERT or T5", ["order"]),
            ("data", model.masked, "BERT or T5", ["masking"]),
            ("data.masking", family == "encoder", "T5", ["sentinels"]),
            ("data", family == "vision", "model.vision", ["image_folder"]),
            ("parallel", family == "vision", "model.vision", ["vision_tensor"]),
            ("checkpoint", family == "vision", "model.vision", ["vision_from"]),
            ("kernels", family not in ("decoder", "bert"), "T5, RETRO or model.vision", ["encoder"]),
        ]
        for name, holds, needs, names in rules:
            try:
                functools.reduce(getattr, name.split("."), self)._only_with(holds, needs, *names)
            except ValueError as error:
                raise ValueError(f"{name}.{error}".replace("set that too, or ", "")) from None
        if model.cross_attention_layers and self.parallel.context > 1:
            raise ValueError(f"{NAMES[family]} has no context parallelism: set parallel.context=1")
        if model.retro and self.train.seq_len % model.retro.chunk:
            raise ValueError(f"train.seq_len={self.train.seq_len} must divide by model.retro.chunk={model.retro.chunk}")
        parts = {"decoder", "encoder", "projector" if model.vision else "cross_attention"}
        parts = parts if family not in ("decoder", "bert") else set()
        if not set(self.train.frozen) < parts and self.train.frozen:
            choice = f"some of {', '.join(sorted(parts))}, and leave one to train" if parts else "none: it has one part"
            raise ValueError(f"train.frozen={list(self.train.frozen)}: of this model, name {choice}")
        return self

    @pydantic.model_validator(mode="after")
    def _savers_fit(self) -> Self:
        fp8, recompute = self.precision.fp8, self.train.recompute
        if fp8.first_layers + fp8.last_layers >= self.model.layers:
            raise ValueError(
                f"precision.fp8.first_layers and last_layers leave none of the {self.model.layers} layers in FP8: "
                "lower them, or use precision.compute=bfloat16"
            )
        if self.lora and self.optimizer.name == "muon":
            raise ValueError("optimizer.name=muon has no effect on LoRA, whose adapters stay with AdamW")
        if self.lora and fp8.gather:
            raise ValueError("precision.fp8.gather has no effect on LoRA's frozen weights: reset it to false")
        if lost := [name for name in self.offload.activations if name not in KEPT[recompute]]:
            raise ValueError(
                f"train.recompute={recompute} keeps no {lost[0]}: offload.activations takes {list(KEPT[recompute])}"
            )
        return self

    @classmethod
    def load(cls, source: str | os.PathLike[str], overrides: Overrides = ()) -> Self:
        """Reads a preset or a YAML file. Overrides map `section.key` to a value, or are `key=value`."""
        return cls.from_settings(read_settings(source), overrides)

    def override(self, overrides: Overrides) -> Self:
        """A copy with these settings changed."""
        return self.from_settings(flatten(self.model_dump(exclude_unset=True)), overrides)

    @classmethod
    def from_settings(cls, *layers: Overrides) -> Self:
        """Builds a config from layers of settings; later ones win."""
        tree: dict[str, Any] = {}
        for layer in map(parse_overrides, layers):
            if any(layer.get(name) is not None for name in LENGTHS):  # It replaces an earlier length of any kind.
                for name in LENGTHS:
                    (tree.get("train") or {}).pop(name.removeprefix("train."), None)
            for name, value in layer.items():
                check_name(name)
                if value is not None and _is_section(name):
                    hint = f" A preset is named with `preset: {value}` or --model." if name == "model" else ""
                    raise InputError(f"{name} is a section, so it cannot be {value!r}: set {name}.KEY=VALUE.{hint}")
                *sections, key = name.split(".")
                node = tree
                for section in sections:
                    if not isinstance(node.get(section), dict):
                        node[section] = {}
                    node = node[section]
                node[key] = value
        try:
            return cls.model_validate(tree)
        except pydantic.ValidationError as error:
            raise InputError("\n".join(map(_explain, error.errors()))) from None

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    def _repr_html_(self) -> str:
        changed, every = (flatten(self.model_dump(mode="json", exclude_defaults=x)) for x in (True, False))
        defaults = {name: value for name, value in every.items() if name not in changed}
        tables = [Table.of(settings, "Setting", "Value")._repr_html_() for settings in (changed, defaults)]
        return f"{tables[0]}<details><summary>Defaults</summary>{tables[1]}</details>"


def presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def fields(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, pydantic.fields.FieldInfo]]:
    """Every setting with its dotted name. A section comes before its settings."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from fields(kind, f"{prefix}{name}.")


def resume_rule(name: str) -> OnResume | None:
    """Returns a setting's `OnResume` marker, or else that of the nearest section around it that has one."""
    markers = _resume_markers()
    while name and name not in markers:
        name = name.rpartition(".")[0]
    return markers.get(name)


@functools.cache
def _resume_markers() -> dict[str, OnResume]:
    return {name: marker for name, field in fields() for marker in field.metadata if isinstance(marker, OnResume)}


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{name}.")
        elif value is not None or name not in Config.model_fields or name == "lora":  # An empty section sets nothing.
            flat[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return flat


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Dotted names and their values. Text stays text until its setting's type converts it."""
    if isinstance(overrides, Mapping):
        return flatten(overrides)
    parsed: dict[str, Any] = {}
    for item in [overrides] if isinstance(overrides, str) else overrides or ():
        name, equals, text = item.partition("=")
        if not equals:
            raise InputError(f"{item!r} is not a setting: write section.key=value")
        many = _is_section(name) or isinstance(getattr(dict(fields()).get(name), "default", None), tuple)
        parsed[name] = _parse_yaml(text, name) if text == "null" or (many and text.startswith(("[", "{"))) else text
    return flatten(parsed)


def read_settings(source: str | os.PathLike[str], *, preset: bool = True) -> dict[str, Any]:
    """The settings of a preset or file, over those of the preset that its `preset` key names."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a preset's name or a YAML file, not a {type(source).__name__}.")
    path = PRESETS / f"{source}.yaml" if source in presets() else Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"{source} is neither a file nor a preset.{_nearest(str(source), presets())} "
            f"The presets: {', '.join(presets())}."
        )
    tree = _parse_yaml(path.read_bytes(), path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no settings: it needs sections such as `model:` and `train:`")
    base = tree.pop("preset", None)
    if base is not None and base not in presets():
        raise InputError(f"{path}: there is no preset {base}.{_nearest(str(base), presets())}")
    return (read_settings(base) if base and preset else {}) | flatten(tree)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a repeated key, of which YAML would silently drop the first."""
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from None


def _is_section(name: str) -> bool:
    return any(known.startswith(f"{name}.") for known in _names())


@functools.cache
def _names() -> list[str]:
    return [name for name, _ in fields()]


def check_name(name: str) -> None:
    names = _names()
    if name not in names:
        key = name.rpartition(".")[2]
        same_key = [known for known in names if known.rpartition(".")[2] == _ELSEWHERE.get(key, key)]
        raise InputError(f"There is no setting {name}.{_nearest(name, same_key or names, cutoff=0)}")


def _nearest(name: str, names: Sequence[str], cutoff: float = 0.5) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, names, 1, cutoff))


def _explain(error: Any) -> str:
    name = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{name} is missing: set it" + (", or start from a preset" if name.startswith("model") else "")
    if error["type"] == "value_error":
        return f"{name}: " * bool(name) + str(error["ctx"]["error"])
    return f"{name}={error['input']!r}: {error['msg']}"
