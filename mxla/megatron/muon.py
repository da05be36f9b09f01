"""Translates Megatron's flags for Muon and for QK-clip, which keeps Muon stable, into `optimizer` settings."""

from collections.abc import Mapping
from typing import Any, get_args

from mxla.checkpoint.source import SavedModel
from mxla.config.training import MuonCoefficients
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, table
from mxla.formats.megatron.model import has_mamba
from mxla.formats.megatron.rules import Settings, copy_settings, within
from mxla.formats.megatron.saved import MegatronCheckpoint
from mxla.formats.megatron.verdicts import NO_EFFECT, UNSUPPORTED

_MAMBA_PROJECTION = "mamba.up.weight"
_ROUTER = "moe.router"
# Megatron leaves these matrices to Adam in some releases, or under a flag of 0.21.
_SOMETIMES_EXCLUDED = _MAMBA_PROJECTION, _ROUTER


def uses_muon(args: Arguments) -> bool:
    return args.optimizer in ("muon", "dist_muon")


def _splits_matrices(arguments: Mapping[str, Any]) -> bool:
    """Whether tensor parallelism cuts any matrix into the blocks that `blockwise` orthogonalizes one by one."""
    sizes = "tensor_model_parallel_size", "expert_tensor_parallel_size"
    return any((arguments.get(name) or 1) > 1 for name in sizes)


def muon_refusals(args: Arguments) -> dict[str, str]:
    """Returns each flag whose value mxla's Muon cannot follow, and the reason."""
    if not uses_muon(args):
        return {}
    refusals = {}
    if args.muon_coefficient_type not in get_args(MuonCoefficients):
        refusals["--muon-coefficient-type"] = f"These are supported: {', '.join(get_args(MuonCoefficients))}."
    if args.muon_scalar_optimizer != "adam":
        refusals["--muon-scalar-optimizer"] = "The weights that Muon leaves are trained by Adam."
    if args.muon_tp_mode == "blockwise" and _splits_matrices(vars(args)):
        refusals["--muon-tp-mode"] = "mxla orthogonalizes whole matrices on any layout, as `duplicated` does."
    has_rope = args.use_rotary_position_embeddings or args.multi_latent_attention
    if args.position_embedding_type == "learned_absolute" and not has_rope:
        refusals["--optimizer"] = "Megatron gives learned positions to Muon, which mxla does not."
    return refusals


def muon_settings(args: Arguments) -> Settings:
    """Returns the `optimizer` settings of Muon and of QK-clip, for those of the two that the flags ask for."""
    settings = copy_settings(args, "optimizer", "qk_clip qk_clip_alpha") if args.qk_clip else {}
    if not uses_muon(args):
        return settings
    exclude = [_MAMBA_PROJECTION] if has_mamba(args) else []
    if args.moe_router_skip_muon and args.num_experts:
        exclude.append(_ROUTER)
    settings |= copy_settings(args, "optimizer.muon", "momentum nesterov iterations rms scale coefficients")
    return (
        settings
        | {"optimizer.name": "muon"}
        | within(
            "optimizer.muon",
            split="qkv" if args.muon_split_qkv else "none",
            dtype="bfloat16" if args.muon_fp32_matmul_prec == "medium" else "float32",
            exclude=exclude,
        )
    )


def check_same_update(args: Arguments, source: MegatronCheckpoint, *, has_optimizer: bool) -> None:
    """Refuses to go on from a checkpoint of Muon with another update, unless a typed flag asks for the change.

    The defaults differ between Megatron's releases, so the job's own flags do not prove that the update is the same.
    Unless the job takes the optimizer's state (`has_optimizer`), only the mode of tensor parallelism is compared.
    """
    saved = Arguments.renamed(source.saved_arguments)
    if not (uses_muon(args) and "muon" in str(saved.get("optimizer"))):
        return
    is_blockwise = saved.get("muon_tp_mode") == "blockwise" and "--muon-tp-mode" not in args.given
    if is_blockwise and (_splits_matrices(saved) or _splits_matrices(vars(args))):
        raise InputError(
            f"{source.path} was trained with --muon-tp-mode blockwise, which orthogonalizes each tensor-parallel shard "
            f"by itself, at a tensor-parallel size of {saved.get('tensor_model_parallel_size', 1)}. mxla always "
            "orthogonalizes whole matrices: to go on with that update, give --muon-tp-mode duplicated."
        )
    if has_optimizer and (changes := _changes(saved, args)):
        raise InputError(
            f"{source.path} was trained with another form of Muon:{''.join(changes)}\n"
            "Give each flag the value that you mean, or start a fresh optimizer with --no-load-optim."
        )


def _changes(saved: Mapping[str, Any], args: Arguments) -> list[str]:
    """Returns a line for each of Muon's flags that is not typed, and whose saved value gives another update."""
    lines = []
    for flag in table().values():
        is_compared = flag.name.startswith("muon_") and flag.name != "muon_tp_mode" and flag.kind not in NO_EFFECT
        if not is_compared or flag.flag in args.given or saved.get(flag.name) is None:
            continue
        old, new = saved[flag.name], getattr(args, flag.name)
        # Of the precisions, only `medium` has the iterations run in bfloat16.
        is_same = (old == "medium") == (new == "medium") if flag.name == "muon_fp32_matmul_prec" else old == new
        if not is_same:
            note = ", which mxla does not support" if flag.kind in UNSUPPORTED else f", and {new} here"
            lines.append(f"\n  {flag.flag}: {flag.name} is {old} there{note}")
    return lines


def excluded_in(source: SavedModel, args: Arguments) -> list[str]:
    """Returns the `optimizer.muon.exclude` that a checkpoint of Muon was trained with, as its Adam state shows.

    Refuses --moe-router-skip-muon if Muon has trained the routers.
    """
    assert source.progress is not None
    with_adam = [name for name in source.progress.moments() if name.startswith("nu.")]
    excluded = [ending for ending in _SOMETIMES_EXCLUDED if any(name.endswith(ending) for name in with_adam)]
    if args.moe_router_skip_muon and args.num_experts and _ROUTER not in excluded:
        raise InputError(
            f"{source.path} holds Muon's state for the routers: leave out --moe-router-skip-muon, or start a fresh "
            "optimizer with --no-load-optim and another --save."
        )
    return excluded
