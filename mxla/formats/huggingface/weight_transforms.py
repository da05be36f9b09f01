"""The ways in which transformers lays out one of our weights. Each serves a module's bias too."""

import itertools
import math

import numpy as np

from mxla.config.model import ModelConfig


class Same:
    """`names` are the modules or tensors that hold the weight there."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return parts[0]

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [ours]


class Linear(Same):
    """torch keeps the outputs first."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return parts[0].T

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [ours.T]


class GateAndValue(Same):
    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return np.stack([part.T for part in parts], axis=-2)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [part.T for part in np.unstack(ours, axis=-2)]


class QueryKeyValue(Same):
    """Three linear layers."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        grouped = [part.T.reshape(*part.shape[1:], model.groups, -1, model.key_size) for part in parts]
        return np.concatenate(grouped, axis=-2)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [part.reshape(*ours.shape[:-3], -1).T for part in np.split(ours, [-2, -1], axis=-2)]


class SideBySide(Same):
    """GPT-2's one projection, inputs first: all queries, then all keys, then all values."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return parts[0].reshape(*parts[0].shape[:-1], 3, model.heads, model.key_size).swapaxes(-3, -2)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [ours.swapaxes(-3, -2).reshape(*ours.shape[:-3], -1)]


class Heads(Same):
    """A linear layer whose outputs we keep by head."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return parts[0].T.reshape(parts[0].shape[1], model.heads, -1)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [ours.reshape(len(ours), -1).T]


class ByGroup(Same):
    """Mamba's input projection, whose outputs there are all z, x, B, C and then dt. We keep a group's together."""

    def _sizes(self, model: ModelConfig) -> np.ndarray:
        mamba, heads = model.mamba, model.mamba.head_count(model.width) // model.mamba.groups
        return np.array([heads * mamba.head_size] * 2 + [mamba.state] * 2 + [heads])

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        groups, theirs = model.mamba.groups, parts[0].T
        pieces = np.split(theirs, groups * self._sizes(model).cumsum()[:-1], axis=-1)
        return np.concatenate([piece.reshape(*theirs.shape[:-1], groups, -1) for piece in pieces], axis=-1)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        pieces = np.split(ours, self._sizes(model).cumsum()[:-1], axis=-1)
        return [np.concatenate([piece.reshape(*ours.shape[:-2], -1) for piece in pieces], axis=-1).T]


class Convolution(ByGroup):
    """The same for x, B and C. There the weight is [channels, 1, taps]."""

    def _sizes(self, model: ModelConfig) -> np.ndarray:
        return super()._sizes(model)[1:4]

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return super().join([part[:, 0] if part.ndim > 1 else part for part in parts], model)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [part[:, None] if part.ndim > 1 else part for part in super().split(ours, model)]


class EachExpert(Same):
    """`*` in the names is the expert."""

    def __init__(self, inner: Same) -> None:
        super().__init__(*inner.names)
        self._inner = inner

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return np.stack([self._inner.join(list(own), model) for own in itertools.batched(parts, len(self.names))])

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [part for own in ours for part in self._inner.split(own, model)]


class Stacked(SideBySide):
    """The same in a linear layer of torch."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return super().join([parts[0].T], model)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [super().split(ours, model)[0].T]


class ByHead(Same):
    """Linear layers without biases, whose outputs we keep side by side within each head."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return np.stack([part.T.reshape(-1, model.heads, model.key_size) for part in parts], axis=2)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [part.reshape(len(ours), -1).T for part in np.unstack(ours, axis=2)]


class Repeated(Same):
    """Under each of its names. The last is the one that counts."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return parts[-1]

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [ours] * len(self.names)


class InABatch(Same):
    """With a first dimension of 1."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return parts[0][0]

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [ours[None]]


class OneRow(Same):
    """A vector, which we keep as a table."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return parts[0][None]

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [ours[0]]


class Patches(Same):
    """A convolution [outputs, 3, patch, patch]."""

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return parts[0].reshape(len(parts[0]), -1).T if parts[0].ndim > 1 else parts[0]

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return [ours.T.reshape(ours.shape[1], 3, math.isqrt(len(ours) // 3), -1) if ours.ndim > 1 else ours]


class OfEncoder(Same):
    """With the encoder's sizes."""

    def __init__(self, inner: Same) -> None:
        super().__init__(*inner.names)
        self._inner = inner

    def join(self, parts: list[np.ndarray], model: ModelConfig) -> np.ndarray:
        return self._inner.join(parts, model.of_encoder)

    def split(self, ours: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
        return self._inner.split(ours, model.of_encoder)
