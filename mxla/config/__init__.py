"""The settings of a run: typed, frozen, and checked without importing JAX."""

from mxla.config.root import Config

__all__ = ["Config"]
