"""Starts each tag's output at how common that tag is.

Most tags are rare. A model that starts at even odds, and whose bias is slow to move, is sure of
many tags that are absent. The automatic tau takes those labels for wrong ones and mutes them, and
the model never recovers.
"""

import flax.traverse_util
import numpy as np

from robust_clip.models.model import Weights


def start_at(labels: np.ndarray, fresh: Weights) -> Weights:
    """The weights, with the log odds of these [rows, tags] labels as the last layer's bias.

    A user's model is left alone unless it has just one bias of that width, and starts it at 0.
    """
    params = flax.traverse_util.flatten_dict(fresh["params"])
    fitting = [p for p, x in params.items() if p[-1] == "bias" and x.shape == labels.shape[1:]]
    last = [path for path in fitting if path[-2:-1] == ("output",)] or fitting
    if len(last) != 1 or np.any(params[last[0]]):
        return fresh
    # One imagined row of each kind keeps the odds finite.
    odds = (1 + (labels == 1).sum(0)) / (1 + (labels == 0).sum(0))
    changed = params | {last[0]: np.log(odds).astype(params[last[0]].dtype)}
    return {**fresh, "params": flax.traverse_util.unflatten_dict(changed)}
