"""Translates Megatron's flags for Muon and for QK-clip, which keeps Muon stable, into `optimizer` settings."""

from typing import get_args

from mxla.checkpoint.source import SavedModel
from mxla.config.training import MuonCoefficients
from mxla.formats.megatron.flags import Arguments
from mxla.formats.megatron.model import has_mamba
from mxla.formats.megatron.rules import Settings, copy_settings, within

_MAMBA_PROJECTION = "mamba.up.weight"
# Megatron leaves these matrices to Adam in some releases, or under a flag of 0.21.
_SOMETIMES_EXCLUDED = _MAMBA_PROJECTION, "moe.router"


def uses_muon(args: Arguments) -> bool:
    return args.optimizer in ("muon", "dist_muon")


def muon_refusals(args: Arguments) -> dict[str, str]:
    """Returns each flag whose value mxla's Muon cannot follow, and the reason."""
    if not uses_muon(args):
        return {}
    refusals = {}
    if args.muon_coefficient_type not in get_args(MuonCoefficients):
        refusals["--muon-coefficient-type"] = f"These are supported: {', '.join(get_args(MuonCoefficients))}."
    if args.muon_scalar_optimizer != "adam":
        refusals["--muon-scalar-optimizer"] = "The weights that Muon leaves are trained by Adam."
    if args.muon_tp_mode == "blockwise" and args.tensor_model_parallel_size > 1:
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
    settings |= copy_settings(args, "optimizer.muon", "momentum nesterov iterations rms scale coefficients")
    return (
        settings
        | {"optimizer.name": "muon"}
        | within(
            "optimizer.muon",
            split="qkv" if args.muon_split_qkv else "none",
            dtype="bfloat16" if args.muon_fp32_matmul_prec == "medium" else "float32",
            exclude=[_MAMBA_PROJECTION] if has_mamba(args) else [],
        )
    )


def excluded_in(source: SavedModel) -> list[str]:
    """Returns the `optimizer.muon.exclude` that a checkpoint of Muon was trained with, as its Adam state shows."""
    assert source.progress is not None
    with_adam = [name for name in source.progress.moments() if name.startswith("nu.")]
    return [ending for ending in _SOMETIMES_EXCLUDED if any(name.endswith(ending) for name in with_adam)]
