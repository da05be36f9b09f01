"""`mxla.check`: what a new block most often gets wrong, found before any training."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from mxla.config import Config
from mxla.config.families import NAMES
from mxla.config.hybrid import repeated
from mxla.config.model import ModelConfig
from mxla.config.tables import Table
from mxla.errors import InputError
from mxla.formats.loading import network_for
from mxla.models.model import Model
from mxla.planning.planner import with_vocabulary

_LONGEST = 512  # Tokens, unless a block may depend on their count.
_TOLERANCE = 1e-5  # Of a block's largest output. A transform over the whole sequence leaves some rounding everywhere.


@dataclasses.dataclass(frozen=True)
class Check:
    """True if all three hold. `problems` says where each first fails."""

    causal: bool
    keeps_documents_apart: bool
    finite_gradients: bool
    problems: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.problems

    def _repr_html_(self) -> str:
        verdicts = {
            name.replace("_", " "): "yes" if x else "NO" for name, x in vars(self).items() if name != "problems"
        }
        return Table.of(
            verdicts | {f"problem {n}": x for n, x in enumerate(self.problems, 1)}, "Check", "Result"
        )._repr_html_()


def check(config: Config | str | os.PathLike[str]) -> Check:
    """Tries one period of a decoder's layers on one device, in float32."""
    config = _shrunk(config if isinstance(config, Config) else Config.load(config))
    network, draws = network_for(config, {}, trains=True), np.random.default_rng(0)
    arrays = network.initialize(config.train.seed)
    first = Model(config, network, arrays)
    # A weight that starts at zero would hide all that lies behind it.
    noise = {key: 0.05 * draws.standard_normal(x.shape, np.float32) for key, x in network.trained(arrays).items()}
    moved = Model(config, network, arrays | {key: arrays[key] + x for key, x in noise.items()})
    length = config.train.seq_len
    tokens = draws.integers(config.model.vocabulary, size=(1, length))
    others, places = (tokens + 1) % config.model.vocabulary, np.arange(length)[None]
    edges = sorted({1, 2, length // 3, length // 2, length // 2 + 1, length - 1} & set(range(1, length)))

    def leaks(changed: np.ndarray, documents: np.ndarray, what: str) -> Iterator[str]:
        before, after = (moved.activations(x, documents=documents) for x in (tokens, np.where(changed, others, tokens)))
        for name in before:
            old, new = np.asarray(before[name])[0], np.asarray(after[name])[0]
            if not np.isfinite(old).all():
                yield f"{name} gives values that are not finite, so {what} could not be tried"
            for place in np.flatnonzero((np.abs(new - old).max(axis=1) > _TOLERANCE * np.abs(old).max()) & ~changed[0]):
                yield f"{name} changes its output at position {place} with {what}"

    ahead = _first(leaks(places >= n, 0 * places, f"the tokens from position {n} on") for n in edges)
    across = _first(
        leaks(changed, (places >= n).astype(int), f"another document, which {how} at position {n}")
        for n in edges
        for changed, how in ((places < n, "ends"), (places >= n, "begins"))
    )
    given = {"tokens": tokens, "documents": places // max(length // 3, 1)}
    broken = _first(_not_finite(model, given, network.block_names) for model in (first, moved))
    return Check(not ahead, not across, not broken, (*ahead, *across, *broken))


def _first(trials: Iterable[Iterator[str]]) -> list[str]:
    return next(([problem] for found in trials for problem in found), [])


@nnx.jit
@nnx.grad
def _gradients(model: Model, given: Mapping[str, jax.Array]) -> jax.Array:
    labels = jnp.roll(given["tokens"], -1, axis=1)
    return optax.softmax_cross_entropy_with_integer_labels(model(**given), labels).mean()


def _not_finite(model: Model, given: Mapping[str, np.ndarray], blocks: list[str]) -> Iterator[str]:
    """From the last block back, since a bad gradient spoils all before it."""
    found: dict[str, bool] = {}
    for key, gradient in nnx.to_pure_dict(_gradients(model, given))["weights"].items():
        names = model._network.slots[key].names
        found |= dict(zip(names, np.isfinite(np.asarray(gradient)).reshape(len(names), -1).all(axis=1), strict=True))
    for block in [*reversed(blocks), ""]:
        for name in (name for name, finite in found.items() if name.startswith(block and f"{block}.") and not finite):
            yield f"the gradient of {name} is not finite"


def _shrunk(config: Config) -> Config:
    model = config.model
    if model.family != "decoder":
        raise InputError(
            f"mxla.check takes a decoder, and this is {NAMES[model.family]}: set model.{model.family}=null."
        )
    layers = model.layers
    if model.pattern:
        names = repeated(model.pattern, layers)
        layers = next(n for n in range(1, layers + 1) if names == names[:n] * (layers // n))
        own: dict[str, Any] = {"layers": layers, "pattern": ",".join(names[:layers])}
    else:
        own = {"layers": layers if model.hybrid else model.routed_layers.index(True) + 1 if model.moe else 1}
    length = config.train.seq_len if model.has_own_blocks else min(config.train.seq_len, _LONGEST)
    kept = {"model": model.model_dump(), "data.tokenizer": config.data.tokenizer, "train.seed": config.train.seed}
    settings = {
        "model": own | {"mtp_layers": 0, "mtp_loss": ModelConfig.model_fields["mtp_loss"].default},
        "precision.compute": "float32",
        "train.seq_len": length,
    }
    return with_vocabulary(Config.from_settings(kept, settings))
