"""A tree crosses to the device and back as one vector, with every bit."""

import jax
import numpy as np

from mxla.inference import transfer


def test_a_tree_comes_back_with_its_bits_shapes_and_types():
    tree = {
        "floats": np.array([[1.5, -0.0], [np.inf, 1e-42]], np.float32),
        "key": np.array([2**32 - 1, 7], np.uint32),
        "rest": (np.array(True), np.array([False, True]), None, np.array([-3], np.int32)),
    }
    words = jax.jit(lambda words: transfer.joined(transfer.split(words, tree)))(transfer.joined(tree))
    found = transfer.split(np.asarray(words), tree)
    assert words.shape == (10,) and jax.tree.structure(found) == jax.tree.structure(tree)
    for ours, given in zip(jax.tree.leaves(found), jax.tree.leaves(tree), strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (given.dtype, given.shape, given.tobytes())
