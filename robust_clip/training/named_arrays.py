"""Trees of arrays as flat dictionaries, which is how checkpoints and fitted models hold them."""

import jax
import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.models.model import Tree

Arrays = dict[str, np.ndarray]


def flatten(tree: Tree) -> Arrays:
    """Names each array by its path, as in `params.output.kernel`, not by its position."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def unflatten(template: Tree, arrays: Arrays) -> Tree:
    """Fills a tree of shapes from named arrays. Orbax does not check the shapes itself."""
    expected = flatten(template)
    for name, leaf in expected.items():
        if name not in arrays or arrays[name].shape != leaf.shape:
            raise InputError(f"The saved model has no array {name} of shape {leaf.shape}.")
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in expected])
