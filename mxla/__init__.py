"""Train transformer, Mamba and MoE models on GPUs with JAX. The names in `__all__` are public; all else is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mxla.api.loading import load_model
    from mxla.api.run import Run
    from mxla.api.training import train
    from mxla.config import Config
    from mxla.diagnostics.model_check import check
    from mxla.errors import InputError
    from mxla.layers.custom import register_block
    from mxla.planning.planner import plan
    from mxla.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = ["Config", "InputError", "Run", "Trainer", "check", "load_model", "plan", "register_block", "train"]

# Imported on first use, so that `mxla --help` need not wait for JAX.
_HOMES = {
    "Config": "config",
    "InputError": "errors",
    "Run": "api.run",
    "Trainer": "training.trainer",
    "check": "diagnostics.model_check",
    "load_model": "api.loading",
    "plan": "planning.planner",
    "register_block": "layers.custom",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mxla' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mxla.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
