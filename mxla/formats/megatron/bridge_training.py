"""Turns what Megatron Bridge's run_config.yaml says about training into the flags of Megatron-LM that say the same.

A job of Bridge has no command line. Most fields of its config are named as in Megatron-LM's `args`, and the others are
translated here. The model and the tokenizer are the business of `run_config.py`.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, as_list, table
from mxla.formats.megatron.run_config import RUN_CONFIG, model_fields, reading_sections
from mxla.formats.megatron.saved_values import checked_value, flags_by_name

# The kinds of flags that decide how a model trains. mxla refuses the last three, unless they have their default.
_KINDS = "routing", "training", "precision", "method", "numbers", "samples"
_OF_THE_DATASET = (
    *("split", "dataloader_type", "eod_mask_loss", "reset_attention_mask", "reset_position_ids"),
    *("fim_rate", "fim_spm_rate", "fim_split_sample", "fim_fragment_rate", "fim_no_prefix"),
)
_NOT_TAKEN = {
    # They concern fresh weights, validation, or the memory of Bridge's machines.
    *("embedding_init_method_std", "data_parallel_random_init", "full_validation", "multiple_validation_sets"),
    *("cpu_offloading_num_layers", "optimizer_cpu_offload"),
    # They come with the model.
    *("moe_router_load_balancing_type", "moe_aux_loss_coeff"),
    # What it means depends on the layout, so it is compared with the job's rather than taken.
    "muon_tp_mode",
}
# Fields that no flag expresses, by section, each with the one value that mxla follows.
_FIXED: dict[str, dict[str, Any]] = {
    "optimizer": {"decoupled_weight_decay": True, "grad_norm_skip_threshold": float("inf")},
    "dataset": {"add_extra_token_to_sequence": True, "inter_document_masking": False},
}
_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.uint8": "fp8"}


def training_flags(checkpoint: Path, *, without: Collection[str]) -> list[str]:
    """Returns the command line for the training of a checkpoint's job, less the flags that have their default.

    `without` are attributes of `args` whose values are not wanted. Raises `InputError` for a malformed value, and for a
    way of training that no flag expresses. Flags that mxla does not support are returned like any other.
    """
    words = []
    with reading_sections(checkpoint / RUN_CONFIG) as sections:
        for name, value in _values(sections).items():
            if name not in without and name not in _NOT_TAKEN:
                words += _words(name, checked_value(flags_by_name()[name], value, key=name))
    return words


def _values(sections: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that are set, by their names in `args`."""
    for section, fixed in _FIXED.items():
        for name, supported in fixed.items():
            if (value := (sections.get(section) or {}).get(name)) not in (None, supported):
                raise InputError(f"{section}.{name} is {value}, and mxla does not train this way.")
    fields: dict[str, Any] = {}
    # A later section wins. The optimizer repeats some of the model's fields.
    for section in ("rng", "train", "ddp", "optimizer", "scheduler"):
        fields |= _set_in(sections.get(section))
    fields |= _set_in(model_fields(sections["model"]))
    dataset = _set_in(sections.get("dataset"))
    known = flags_by_name()
    values = {
        name: _DTYPES.get(value.get("_target_", ""), value) if isinstance(value, dict) else value
        for name, value in Arguments.renamed(fields | dataset).items()
        if name in known and known[name].kind in _KINDS
    }
    if values.get("muon_fp32_matmul_prec") == "highest":
        values["muon_fp32_matmul_prec"] = "high"
    if "muon" not in str(values.get("optimizer")):
        values = {name: value for name, value in values.items() if not name.startswith("muon_")}
    if values.get("weight_decay_incr_style", "constant") == "constant":
        values.pop("end_weight_decay", None)
        if "start_weight_decay" in values:  # The scheduler overwrites the optimizer's weight decay.
            values["weight_decay"] = values.pop("start_weight_decay")
    if values.get("bf16") and fields.get("grad_reduce_in_fp32") is False:
        values["grad_reduce_in_bf16"] = True
    return values | _dataset_values(dataset)


def _dataset_values(dataset: dict[str, Any]) -> dict[str, Any]:
    values = {name: dataset[name] for name in _OF_THE_DATASET if name in dataset}
    if "random_seed" in dataset:  # mxla has one seed, and only the order of the samples can follow Megatron's.
        values["seed"] = dataset["random_seed"]
    has_no_mask = dataset.get("skip_getting_attention_mask_from_dataset") or not dataset.get("create_attention_mask", 1)
    if values.get("reset_attention_mask") and has_no_mask:
        del values["reset_attention_mask"]
    if "fim_rate" in dataset:
        tokens = dataset.get("fim_extra_tokens", {})
        values["fim_data"] = True
        values |= {f"fim_{role}_token": tokens[role] for role in ("prefix", "middle", "suffix") if role in tokens}
    return values


def _set_in(section: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (section or {}).items() if value is not None}


def _words(name: str, value: Any) -> list[str]:
    """Returns the words that give an attribute of `args` this value, or none if that is its default."""
    flag = flags_by_name()[name]
    if value == flag.default or value == []:
        return []
    if flag.values == "0":  # A switch may have one row for each of its values.
        return [next(row.flag for row in table().values() if (row.name, row.type) == (name, "on" if value else "off"))]
    if flag.values == "1":
        return [f"{flag.flag}={value}"]
    return [flag.flag, *map(str, as_list(value))]
