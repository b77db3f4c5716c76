"""The `net` and the views that a method's `objective` gets.

The method is written as if for one device: it sees the whole batch. Each call of the model is
shared among the devices and its result gathered, so every device computes the same next state.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax.core import tracers

from robust_clip._src.risks import gather
from robust_clip.models.model import Inputs, Model, Randomness, Tree, Weights, count_rows
from robust_clip.targets import Target


class StepNet:
    """A `methods.Net` for one step, which notes what the method does with it.

    Attributes:
      batch_stats: The model's statistics, after every call so far in training mode.
      used_average: Whether the method has read the averaged weights.
    """

    def __init__(
        self,
        model: Model,
        target: Target,
        weights: Weights,
        average: Weights | None,
        view: Callable[[str, int], Inputs],
        keys: Callable[[jax.Array], Randomness],
        axis_name: str | None,
    ) -> None:
        """`view` gives the whole batch's inputs, and `keys` the model's keys for some places."""
        self._model, self._target = model, target
        self._weights, self._average = weights, average
        self._make_view, self._keys, self._axis_name = view, keys, axis_name
        self._trace = tracers.current_trace()
        self._views: dict[tuple[str, int], Inputs] = {}
        self._logits_of_views: dict[str, jax.Array] = {}
        self._calls = 0
        self.batch_stats = weights["batch_stats"]
        self.used_average = False

    def view(self, kind: str, draw: int = 0) -> Inputs:
        """The whole batch's inputs."""
        if (kind, draw) in self._views:
            return self._views[kind, draw]
        whole = self._make_view(kind, draw)
        if not self._is_nested():
            self._views[kind, draw] = whole
        return whole

    def __call__(self, x: Inputs) -> jax.Array:
        logits = self._target.logits(self._train(self._model.apply, x))
        self._note("trained", x, logits)
        return logits

    def features(self, x: Inputs) -> jax.Array:
        return self._train(self._model.features, x)

    def average(self, x: Inputs) -> jax.Array:
        self.used_average = True
        # The dry run that finds out whether the run needs an average has none yet.
        logits = self._evaluate(self._average or self._weights, x)
        self._note("averaged", x, logits)
        return logits

    def batch_logits(self) -> jax.Array:
        """Logits of the batch for the training metrics: the method's own, if it made any."""
        for source in ("trained", "averaged"):
            if source in self._logits_of_views:
                return self._logits_of_views[source]
        return self._evaluate(self._weights, self.view("plain"))

    def _train(self, apply: Callable[..., tuple[jax.Array, Tree]], x: Inputs) -> jax.Array:
        rows = self._own_rows(count_rows(x))
        keys = self._keys(rows)
        if self._calls:
            keys = keys.fold_in(self._calls)
        self._calls += 1
        weights = {"params": self._weights["params"], "batch_stats": self.batch_stats}
        outputs, batch_stats = apply(weights, self._take(x, rows), keys)
        if not self._is_nested():
            self.batch_stats = jax.lax.stop_gradient(batch_stats)
        return gather(outputs, self._axis_name)[: count_rows(x)]

    def _evaluate(self, weights: Tree, x: Inputs) -> jax.Array:
        weights, x = jax.lax.stop_gradient((weights, x))
        outputs = self._model.apply(weights, self._take(x, self._own_rows(count_rows(x))))[0]
        return self._target.logits(gather(outputs, self._axis_name)[: count_rows(x)])

    def _own_rows(self, count: int) -> jax.Array:
        """This device's share of `count` rows. Shares are evened out with the first rows again."""
        axis = self._axis_name
        if axis is None:
            return jnp.arange(count)
        devices = jax.lax.axis_size(axis)
        if self._model.batch_norm and count % devices:
            return jnp.arange(count)  # Repeating only some rows would shift the statistics.
        share = math.ceil(count / devices)
        return (jax.lax.axis_index(axis) * share + jnp.arange(share)) % count

    def _take(self, x: Inputs, rows: jax.Array) -> Inputs:
        if self._axis_name is None:
            return x
        return jax.tree.map(lambda leaf: leaf[rows], x)

    def _note(self, source: str, x: Inputs, logits: jax.Array) -> None:
        if any(x is view for view in self._views.values()) and not self._is_nested():
            self._logits_of_views.setdefault(source, logits)

    def _is_nested(self) -> bool:
        """Whether the method is inside a `jax.grad` or `lax.cond`, which no value may outlive."""
        return tracers.current_trace() != self._trace
