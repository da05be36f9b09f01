"""`Config`, which holds every section, and how it is read from presets, YAML files and overrides.

It takes the place of Megatron's `args` and `validate_args`. A section is a frozen pydantic model that checks its own
fields, and the checks here are those that span sections. A preset is a built-in YAML file, such as `llama3-8b`. A
section marked `OnResume.FREE` may change when a run resumes. In the other sections each setting has its own marker.
"""

import difflib
import functools
import operator
import os
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import pydantic
import yaml

from mxla.config.blocks.attention import AttentionSpec
from mxla.config.blocks.encoder import encoder_spec
from mxla.config.blocks.layers import distinct_specs
from mxla.config.blocks.mlp import MlpSpec
from mxla.config.families import FAMILY_NAMES
from mxla.config.machine import ClusterConfig, KernelsConfig, ParallelConfig
from mxla.config.model import ModelConfig
from mxla.config.on_resume import OnResume
from mxla.config.post_training import DistillConfig, DpoConfig, GrpoConfig
from mxla.config.precision import OffloadConfig, PrecisionConfig
from mxla.config.run import CheckpointConfig, DataConfig, EvalConfig, LogConfig
from mxla.config.section import Section
from mxla.config.stage_entries import Stages
from mxla.config.tables import HtmlTable
from mxla.config.training import LENGTH_SETTINGS, SAVED_ACTIVATIONS, LoraConfig, OptimizerConfig, TrainConfig
from mxla.errors import InputError

# Either a mapping, nested or by dotted name, or strings of the form `section.key=value`.
type Overrides = Mapping[str, Any] | Sequence[str]

PRESETS = Path(__file__).parent / "presets"
# Other frameworks' names for our settings. For these, the nearest spelling would suggest the wrong setting.
_FOREIGN_NAMES = {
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
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "num_iterations": "iterations",
    "loss_type": "loss",
    "importance_sampling_level": "ratio",
    "reward_funcs": "reward",
}


class _Requirement(NamedTuple):
    """Settings of one section that have an effect only if the model meets a condition."""

    section: str
    names: Sequence[str]
    is_met: bool
    needs: str  # The condition, as the error message words it.


class Config(Section):
    """All settings of a run. Frozen: `override` returns a changed copy."""

    model: ModelConfig
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig | None = None
    dpo: DpoConfig = DpoConfig()
    distill: DistillConfig = DistillConfig()
    grpo: GrpoConfig = GrpoConfig()
    parallel: Annotated[ParallelConfig, OnResume.FREE] = ParallelConfig()
    cluster: Annotated[ClusterConfig, OnResume.FREE] = ClusterConfig()
    precision: PrecisionConfig = PrecisionConfig()
    offload: Annotated[OffloadConfig, OnResume.FREE] = OffloadConfig()
    kernels: Annotated[KernelsConfig, OnResume.FREE] = KernelsConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: Annotated[EvalConfig, OnResume.FREE] = EvalConfig()
    log: Annotated[LogConfig, OnResume.FREE] = LogConfig()
    stages: Annotated[Stages, OnResume.INHERITED] = ()
    """Changes of the data, the batch, RoPE or the layout after a step: `[{after: 900, train: {seq_len: 8192}}]`."""

    @pydantic.model_validator(mode="after")
    def _fits_blocks(self) -> Self:
        """Refuses parallelism and kernels for a kind of block (such as MoE or Mamba) that the model lacks."""
        has_experts = bool(self.model.moe)
        kernels = {spec.kernel for spec in distinct_specs(self.model)}
        has_mamba = "mamba" in kernels
        has_attention = "attention" in kernels
        encoder = encoder_spec(self.model)
        specs = [*distinct_specs(self.model), *(encoder.blocks if encoder else ())]
        has_mlp = any(isinstance(spec, MlpSpec) for spec in specs)
        has_qk_norm = any(isinstance(spec, AttentionSpec) and spec.fuses_qk_norm for spec in specs)
        if self.optimizer.qk_clip and self.model.qk_norm and not self.model.latent:
            raise ValueError(
                "optimizer.qk_clip has no effect after a QK norm, which undoes its scaling of the weights: "
                "leave out optimizer.qk_clip or model.qk_norm"
            )
        if self.optimizer.qk_clip and self.lora:
            raise ValueError("optimizer.qk_clip scales attention's weights, which LoRA freezes: leave it out")
        may_have_dispatcher = has_experts or self.parallel.dispatcher == "all_to_all"  # Stored configs have that one.
        requirements = [
            _Requirement("parallel", ["expert", "expert_tensor", "expert_buffer"], has_experts, "model.moe.experts"),
            _Requirement("parallel", ["dispatcher"], may_have_dispatcher, "model.moe.experts"),
            _Requirement("kernels", ["moe"], has_experts, "model.moe.experts"),
            _Requirement("kernels", ["mamba"], has_mamba, "an M in model.pattern"),
            _Requirement("kernels", ["deltanet"], "deltanet" in kernels, "a G in model.mixers or model.pattern"),
            _Requirement("kernels", ["attention"], has_attention, "a * in model.pattern"),
            _Requirement("kernels", ["mlp"], has_mlp, "a dense MLP"),
            _Requirement("kernels", ["qk_norm"], has_qk_norm, "model.qk_norm by head, without latent attention"),
            _Requirement("log", ["attention_logits"], has_attention, "a * in model.pattern"),
            _Requirement("optimizer", ["qk_clip"], has_attention, "a * in model.pattern"),
            _Requirement("parallel", ["context_exchange"], has_attention, "a * in model.pattern"),
        ]
        self._refuse_unmet(requirements, remedy="set that too, or reset")
        return self

    @pydantic.model_validator(mode="after")
    def _fits_family(self) -> Self:
        """Refuses settings that the model's family does not use or does not support.

        The family is "decoder", "bert", "encoder" (T5), "retro" or "vision" (a vision-language model).
        """
        model = self.model
        family = model.family
        packing_settings = ["packing", "pack_tokens", "isolate_documents", "reset_positions", "mask_end_loss"]
        can_pack = family in ("decoder", "vision")
        # `model.masked` is true of BERT and T5, which learn to fill in masked tokens.
        requirements = [
            _Requirement("data", packing_settings, can_pack, "a decoder or a vision-language model"),
            _Requirement("data", ["add_start", "add_end"], not model.masked, "a model that reads from left to right"),
            _Requirement("data", ["order"], not (model.retro or model.vision), "a decoder, BERT or T5"),
            _Requirement("data", ["masking"], model.masked, "BERT or T5"),
            _Requirement("data.masking", ["sentinels"], family == "encoder", "T5"),
            _Requirement("data", ["image_folder"], family == "vision", "model.vision"),
            _Requirement("parallel", ["vision_tensor"], family == "vision", "model.vision"),
            _Requirement("checkpoint", ["vision_from"], family == "vision", "model.vision"),
            _Requirement("optimizer", ["qk_clip"], family == "decoder", "a decoder"),
            _Requirement("log", ["attention_logits"], family == "decoder", "a decoder"),
            _Requirement("data", ["fim"], family == "decoder", "a decoder"),
            _Requirement("eval", ["tasks"], family == "decoder", "a decoder"),
            _Requirement("kernels", ["encoder"], family not in ("decoder", "bert"), "T5, RETRO or model.vision"),
        ]
        self._refuse_unmet(requirements, remedy="reset")
        if model.cross_attention_layers and self.parallel.context > 1:
            raise ValueError(f"{FAMILY_NAMES[family]} has no context parallelism: set parallel.context=1")
        if model.retro and self.train.seq_len % model.retro.chunk:
            raise ValueError(f"train.seq_len={self.train.seq_len} must divide by model.retro.chunk={model.retro.chunk}")
        return self

    @pydantic.model_validator(mode="after")
    def _fits_objective(self) -> Self:
        """Refuses the settings of another objective, and those that this one cannot follow."""
        train = self.train
        objective = train.objective
        requirements = [
            _Requirement(name, list(section.model_fields), objective == name, f"train.objective={name}")
            for name, section in (("dpo", DpoConfig), ("distill", DistillConfig), ("grpo", GrpoConfig))
        ]
        self._refuse_unmet(requirements, remedy="set that too, or reset")
        if objective == "cross_entropy":
            return self
        if self.model.family != "decoder":
            raise ValueError(f"train.objective={objective} is for a decoder, not {FAMILY_NAMES[self.model.family]}")
        unused = {"train": ["z_loss", "loss_average"], "data": []}
        if objective != "distill":
            unused["data"] += ["isolate_documents", "order", "fim", "mask_end_loss", "text_key", "reader_version"]
            if self.data.overlong == "truncate" or self.data.reset_positions is False:
                raise ValueError(f"{objective} takes neither data.overlong=truncate nor data.reset_positions=false")
        if objective == "grpo":
            unused["train"] += ["rampup", "rerun_suspects", "rerun_steps"]
            unused["data"] += ["weights", "validation_weights", "split", "pack_tokens", "add_end"]
        for section, names in unused.items():
            if name := getattr(self, section)._first_changed(names):
                raise ValueError(f"{section}.{name} does not go with train.objective={objective}: leave it out")
        if self.has_reference and self.lora and self.checkpoint.take_over != "weights":
            raise ValueError(
                f"under LoRA, {objective}'s reference is the model without adapters, so they must start afresh: "
                "leave out checkpoint.take_over"
            )
        if objective == "distill" and self.distill.teacher is None:
            raise ValueError("train.objective=distill needs a model as distill.teacher")
        if objective == "grpo" and train.batch_size % self.grpo.group_size:
            raise ValueError(
                f"train.batch_size={train.batch_size} counts a step's completions, so it must divide by "
                f"grpo.group_size={self.grpo.group_size}"
            )
        return self

    @property
    def has_reference(self) -> bool:
        """Whether the objective compares the model with the one that the run started from."""
        return self.train.objective == "dpo" or self.grpo.beta > 0

    def _refuse_unmet(self, requirements: Sequence[_Requirement], remedy: str) -> None:
        """Raises for the first setting that differs from its default although its requirement is not met.

        `remedy` begins the advice in the error, which goes on with the setting's name and its default.
        """
        for requirement in requirements:
            section: Section = operator.attrgetter(requirement.section)(self)
            if not requirement.is_met and (name := section._first_changed(requirement.names)):
                raise ValueError(
                    f"{requirement.section}.{name} has no effect without {requirement.needs}: "
                    f"{remedy} {name} to {section._default_text(name)}"
                )

    @pydantic.model_validator(mode="after")
    def _frozen_parts_exist(self) -> Self:
        """Checks that `train.frozen` names parts that the model has, such as its encoder, and leaves one to train."""
        frozen = self.train.frozen
        if not frozen:
            return self
        problem = f"train.frozen={list(frozen)}: of this model, name"
        if self.model.family in ("decoder", "bert"):
            raise ValueError(f"{problem} none: it has one part")
        parts = {"decoder", "encoder", "projector" if self.model.vision else "cross_attention"}
        if not set(frozen) < parts:  # A proper subset.
            raise ValueError(f"{problem} some of {', '.join(sorted(parts))}, and leave one to train")
        return self

    @pydantic.model_validator(mode="after")
    def _memory_savings_fit(self) -> Self:
        """Refuses combinations of FP8, LoRA, Muon and offloading in which one of them would do nothing."""
        fp8 = self.precision.fp8
        if fp8.first_layers + fp8.last_layers >= self.model.layers:
            raise ValueError(
                f"precision.fp8.first_layers and last_layers leave none of the {self.model.layers} layers in FP8: "
                "lower them, or use precision.compute=bfloat16"
            )
        if self.lora and self.optimizer.name == "muon":
            raise ValueError("optimizer.name=muon has no effect on LoRA, whose adapters stay with AdamW")
        if self.lora and fp8.gather:
            raise ValueError("precision.fp8.gather has no effect on LoRA's frozen weights: reset it to false")
        recompute = self.train.recompute
        saved = SAVED_ACTIVATIONS[recompute]  # What is kept for the backward pass. Nothing else can be offloaded.
        for name in self.offload.activations:
            if name not in saved:
                raise ValueError(
                    f"train.recompute={recompute} keeps no {name}: offload.activations takes {list(saved)}"
                )
        return self

    @property
    def tracks_attention_logits(self) -> bool:
        """Whether a train step finds each head's largest attention logit."""
        return self.log.attention_logits or self.optimizer.qk_clip is not None

    @classmethod
    def load(cls, source: str | os.PathLike[str], overrides: Overrides = ()) -> Self:
        """Reads a preset or a YAML file. Overrides map `section.key` to a value, or are `key=value`."""
        return cls.from_settings(read_settings(source), overrides)

    def override(self, overrides: Overrides) -> Self:
        """Returns a copy with these settings changed. Those that were never set still count as unset in it."""
        return self.from_settings(flatten(self.model_dump(exclude_unset=True)), overrides)

    @classmethod
    def from_settings(cls, *layers: Overrides) -> Self:
        """Builds a config from several sets of overrides, laid over each other so that later ones win.

        A later `train.steps`, `train.epochs` or `train.tokens` replaces an earlier one of any of the three. An unknown
        name or an invalid value raises `InputError`.
        """
        tree: dict[str, Any] = {}
        for overrides in map(parse_overrides, layers):
            _merge_overrides(tree, overrides)
        try:
            return cls.model_validate(tree)
        except pydantic.ValidationError as error:
            raise InputError("\n".join(map(_explain, error.errors()))) from None

    def to_yaml(self) -> str:
        """Returns every setting as YAML, which `load` reads back."""
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    def _repr_html_(self) -> str:
        """Shows the settings that differ from their defaults, and the others folded away."""
        changed = flatten(self.model_dump(mode="json", exclude_defaults=True))
        settings = flatten(self.model_dump(mode="json"))
        defaults = {name: value for name, value in settings.items() if name not in changed}
        changed_html = HtmlTable.of(changed, "Setting", "Value")._repr_html_()
        defaults_html = HtmlTable.of(defaults, "Setting", "Value")._repr_html_()
        return f"{changed_html}<details><summary>Defaults</summary>{defaults_html}</details>"


def _sets_length(settings: Mapping[str, Any]) -> bool:
    """Whether these settings give a length in steps, epochs or tokens, which replaces an earlier one of any kind."""
    return any(settings.get(name) is not None for name in LENGTH_SETTINGS)


def _merge_overrides(tree: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Writes settings, given by dotted name, into the nested `tree`. Refuses a name that is no setting."""
    if _sets_length(overrides) and tree.get("train"):
        for name in LENGTH_SETTINGS:
            tree["train"].pop(name.removeprefix("train."), None)
    for name, value in overrides.items():
        if name.startswith("stages."):
            raise InputError("stages is a list: begin each stage with `- after: STEP`.")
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


def presets() -> list[str]:
    """Returns the names of the built-in presets."""
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def fields(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, pydantic.fields.FieldInfo]]:
    """Yields every section and setting with its dotted name. A section comes before its settings."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for annotation in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, Section):
                yield from fields(annotation, f"{prefix}{name}.")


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
    """Returns nested settings by dotted name, with paths as strings.

    A top-level section that is None, such as a bare `log:` in YAML, sets nothing. But `lora: null` turns LoRA off.
    """
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        is_empty_section = value is None and name in Config.model_fields and name not in ("lora", "stages")
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{name}.")
        elif not is_empty_section:
            flat[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return flat


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Returns overrides by dotted name, without checking that the names are settings.

    In `key=value`, only `null`, a list or a section's mapping is parsed, as YAML. Any other value stays text until its
    setting's type converts it.
    """
    if isinstance(overrides, Mapping):
        return flatten(overrides)
    if isinstance(overrides, str):
        overrides = [overrides]
    parsed: dict[str, Any] = {}
    for item in overrides or ():
        name, equals, text = item.partition("=")
        if not equals:
            raise InputError(f"{item!r} is not a setting: write section.key=value")
        is_yaml = text == "null" or (text.startswith(("[", "{")) and _holds_many(name))
        parsed[name] = _parse_yaml(text, name) if is_yaml else text
    return flatten(parsed)


def _holds_many(name: str) -> bool:
    """Whether this name is a section or takes a list. For any other setting, a text such as `[SEP]` is no list.

    A setting that takes a list is known by its default, which must therefore be a tuple.
    """
    field = dict(fields()).get(name)
    return _is_section(name) or (field is not None and isinstance(field.default, tuple))


def read_settings(source: str | os.PathLike[str], *, preset: bool = True) -> dict[str, Any]:
    """Returns the settings of a preset or a YAML file, by dotted name.

    A file's `preset` key names a preset whose settings lie under the file's own. `preset=False` leaves those out.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a preset's name or a YAML file, not a {type(source).__name__}.")
    path = PRESETS / f"{source}.yaml" if source in presets() else Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"{source} is neither a file nor a preset.{_did_you_mean(str(source), presets())} "
            f"The presets: {', '.join(presets())}."
        )
    tree = _parse_yaml(path.read_bytes(), path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no settings: it needs sections such as `model:` and `train:`")
    base = tree.pop("preset", None)
    if base is not None and base not in presets():
        raise InputError(f"{path}: there is no preset {base}.{_did_you_mean(str(base), presets())}")
    base_settings = read_settings(base) if base and preset else {}
    own_settings = flatten(tree)
    if _sets_length(own_settings):
        base_settings = {name: value for name, value in base_settings.items() if name not in LENGTH_SETTINGS}
    return base_settings | own_settings


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, of which PyYAML would silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Returns a YAML mapping as a dictionary, or raises `yaml.MarkedYAMLError` at a repeated key."""
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, origin: object) -> Any:
    """Parses YAML. `origin` is the file or the setting that an error names."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from None


def _is_section(name: str) -> bool:
    return any(known.startswith(f"{name}.") for known in _names())


@functools.cache
def _names() -> list[str]:
    """Returns the dotted names of all sections and settings."""
    return [name for name, _ in fields()]


def check_name(name: str) -> None:
    """Refuses a dotted name that is neither a section nor a setting, and suggests the nearest one."""
    names = _names()
    if name in names:
        return
    key = name.rpartition(".")[2]
    key = _FOREIGN_NAMES.get(key, key)
    with_same_key = [known for known in names if known.rpartition(".")[2] == key]
    raise InputError(f"There is no setting {name}.{_did_you_mean(name, with_same_key or names, cutoff=0)}")


def _did_you_mean(name: str, names: Sequence[str], cutoff: float = 0.5) -> str:
    """Returns a sentence that suggests the closest of `names`, or an empty string if none is close."""
    matches = difflib.get_close_matches(name, names, n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def _explain(error: Any) -> str:
    """Words one of pydantic's errors as a line that names the setting."""
    name = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        if name.startswith("model"):
            return f"{name} is missing: set it, or start from a preset"
        return f"{name} is missing: set it"
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        return f"{name}: {message}" if name else message
    return f"{name}={error['input']!r}: {error['msg']}"


def vit_tensor_parallel_size(config: Config) -> int:
    """Returns the number of devices that split the vision encoder's weights. It is 1 for a model without one."""
    if config.model.vision is None:
        return 1
    return config.parallel.vision_tensor or config.parallel.tensor
