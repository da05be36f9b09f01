"""The Pallas kernels by the names that tuned tables use, each with the parameters that `make gpu-tune` tries.

A candidate holds what it changes from the defaults in the kernel's source. Each passes the three gates, so sizes
that shared memory cannot hold are left out.
"""

import itertools
from typing import Any


def _grid(**values: tuple[Any, ...]) -> list[dict[str, Any]]:
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


_SORTING = _grid(sort_gain=(1.0, 2.0))  # Tiles go out longest first whenever that balances them better, or hardly ever.
_BANDS = _grid(band=(4, 16))
_GROUPED = [*_BANDS, {"stages": 3}, {"stages": 2, "depth": 128}]
_TRITON = [{"warps": 8}, {"stages": 3}, *_grid(depth=(64,), stages=(3,), warps=(4, 8))]

SWEEPS: dict[str, list[dict[str, Any]]] = {
    "attention_forward/64x64": [*_grid(stages=(2, 4)), {"held_stages": 1}, {"streamed": 64, "stages": 4}, *_SORTING],
    "attention_key_gradients/64x64": [
        *_grid(stages=(2, 4), order=("early", "late")),
        *_grid(order=("early", "serial")),
        *_grid(streamed=(64,), stages=(4,), order=("early", "late")),
        {"held_stages": 1},
    ],
    "attention_query_gradients/64x64": [*_grid(stages=(2, 4)), {"held_stages": 1}, {"streamed": 64, "stages": 4}],
    "attention_forward/128x128": [{"held_stages": 1}, *_grid(streamed=(64,), stages=(3, 4))],
    "attention_fused_gradients/128x128": [],
    "attention_fused_gradients/64x64": [],
    "moe_gather_sum": [],
    "moe_up_projection": _GROUPED,
    "moe_product": _GROUPED,
    "moe_hidden_gradients": [*_BANDS, {"stages": 3}],
    "moe_weight_gradients": _GROUPED,
    "mamba_states": _grid(stages=(2, 4)),
    "mamba_outputs": [{"stages": 2}],
    "mamba_query_gradients": [],
    "deltanet_chunks": [],  # The delta rule's four kernels together.
    "fp8_product/256": [*_BANDS, {"stages": 3}],
    "fp8_product/128": [*_BANDS, *_grid(stages=(3, 5))],
    "paged_attention/64x64": _grid(stages=(2, 3, 6)),
    "paged_attention/128x128": _grid(stages=(3, 4)),
    "attention_key_gradients/128x128": [{"order": "late"}, *_grid(stages=(2, 4), order=("early", "late"))],
    "attention_query_gradients/128x128": [{"stages": 2}, {"streamed": 128, "stages": 2, "held_stages": 1}],
    "attention_forward/192x128": _grid(stages=(2,), held_stages=(1, 2)),
    "attention_key_gradients/192x128": [{"stages": 3}],
    "attention_query_gradients/192x128": [{"stages": 2}],
    "paged_attention/576": [],
    "attention_forward/256x256": [],
    "attention_key_gradients/256x256": [],
    "attention_query_gradients/256x256": [],
    "norm_forward": _grid(elements=(1024, 4096)),
    "norm_gradients": [*_grid(elements=(1024, 4096)), *_grid(warps_per_sm=(8, 32))],
    "qknorm_forward": _grid(elements=(512, 2048)),
    "qknorm_gradients": _grid(elements=(512, 2048)),
    "loss_cross_entropy": [{"warps": 8}, {"vectors": 3}],
    "cast_fp8": [],
    "ampere_up_projection": [x for x in _TRITON if x.get("warps") != 4],  # With 4, a deeper stage spills on an A100.
    "ampere_product": _TRITON,
    "ampere_hidden_gradients": [{"stages": 3}, {"depth": 64, "stages": 3}],
    "ampere_weight_gradients": _TRITON,
    "flash2_forward/64x64": [{"warps": 8}, {"stages": 4}],
    "flash2_query_gradients/64x64": [{"streamed": 64, "warps": 8}],
    "flash2_key_gradients/64x64": [{"streamed": 16}],
    "flash2_forward/128x128": [{"stages": 2}],
    "flash2_query_gradients/128x128": [{"held": 64, "warps": 4}],
    "flash2_key_gradients/128x128": [{"stages": 2}],
    "flash2_paged/64x64": _grid(stages=(2, 4)),
    "flash2_paged/128x128": [{"stages": 2}],
    "flash2_paged/576": [],
    "ssd_states": [{"stages": 2}],
    "ssd_outputs": [{"stages": 3}],
    "ssd_query_gradients": _grid(stages=(1, 3)),
    "delta2_chunks": [],
}


def is_beyond_hopper(name: str) -> bool:
    """Whether the kernel is for the GPUs other than Hopper, which has one of its own for the job."""
    return name.startswith(("ampere_", "flash2_", "ssd_", "delta2_"))


def is_triton(name: str) -> bool:
    """Whether the kernel is written for Pallas's Triton backend, and so runs on every NVIDIA GPU from Ampere on."""
    return is_beyond_hopper(name) or name.startswith(("norm_", "qknorm_", "loss_", "cast_"))
