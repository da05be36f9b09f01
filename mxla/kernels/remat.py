"""Names for the values that a backward pass may keep, and the policies that choose among them."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from mxla.config.training import KEPT

_INPUT, _PROJECTION, _MIXED, _CHOICE = "inputs", "projections", "mixers", "choices"


def name_input(x: Array) -> Array:
    """Marks a layer's input, which is kept even without a name."""
    return checkpoint_name(x, _INPUT)


def save_matmul_output(x: Array) -> Array:
    """Marks a value that it would take a matmul to compute again."""
    return checkpoint_name(x, _PROJECTION)


def name_choice(x: Array) -> Array:
    """Marks a decision. It is always kept, since other rounding could tip it the other way."""
    return checkpoint_name(x, _CHOICE)


def name_mixed(x: Array) -> Array:
    """Marks the output of a kernel that mixes positions."""
    return checkpoint_name(x, _MIXED)


def name_attention_residuals(q: Array, k: Array, v: Array, out: Array, lse: Array) -> tuple[Array, ...]:
    return *map(save_matmul_output, (q, k, v)), name_mixed(out), name_mixed(lse)


def policy(recompute: str, offloaded: Collection[str] = ()) -> Callable[..., Any]:
    """The `jax.checkpoint` policy for `train.recompute` and `offload.activations`."""
    names = KEPT[recompute]
    named = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[_CHOICE, *(name for name in names if name not in offloaded)],
        names_which_can_be_offloaded=offloaded,
        offload_src="device",
        offload_dst="pinned_host",
    )

    def keep(primitive: Any, *args: Any, **params: Any) -> Any:
        # JAX's own rule for cuDNN makes residuals that cannot be named.
        from_cudnn = primitive.name.startswith("dot_product_attention_fwd")
        return (from_cudnn and _MIXED in names) or named(primitive, *args, **params)

    return keep
