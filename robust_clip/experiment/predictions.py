"""Puts a model's outputs in the form that suits its target, for Python and for a CSV file."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np

from robust_clip.data.dataset import Ids
from robust_clip.targets import Preference, Tags, Target, Tokens

_TIE = "tie"


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What a model says of some examples.

    Attributes:
      logits: As the target has them on the host.
      scale: What calibrates them.
      places: For words, where they are in each row; see `Target.examples_of_logits`.
      ids: The name of each file, or of each word.
    """

    target: Target
    logits: np.ndarray
    scale: float
    places: np.ndarray
    ids: Ids | None

    def outputs(self) -> np.ndarray:
        is_tags = isinstance(self.target, Tags)
        return self._by_example(np.diff(self.logits)[..., 0] if is_tags else self.logits)

    def probabilities(self) -> np.ndarray:
        return self._by_example(self._chances())

    def labels(self, classes: np.ndarray, multi_hot: bool) -> np.ndarray:
        if isinstance(self.target, Tags) and multi_hot:
            return self.target.predict(self.logits)
        found = self._labels(classes)
        if isinstance(self.target, Tokens):
            return _ragged([own.tolist() for own in self._by_example(found)])
        return found

    def table(self, names: Sequence[str]) -> list[list[object]]:
        """A header, then a line for each example or word: `prediction`, `p_NAME`, and more."""
        labels = self._labels(np.array(names, object))
        if isinstance(self.target, Tags):
            labels = np.array([json.dumps(own, ensure_ascii=False) for own in labels], object)
        columns: list[tuple[str, Sequence[object]]] = [("prediction", labels.tolist())]
        columns += _numbers("p", names, self._chances())
        if isinstance(self.target, Preference):
            columns += _numbers("reward", names, self.scale * self.logits)
        if isinstance(self.target, Tokens):
            rows = self.target.examples_of_logits(self.places)
            positions = np.arange(len(rows)) - rows.searchsorted(rows)
            columns += [("row", rows.tolist()), ("position", positions.tolist())]
        if self.ids:  # A folder has no order that a user could line these rows up with.
            columns.append(self.ids)
        return [list(line) for line in zip(*([name, *own] for name, own in columns), strict=True)]

    def _chances(self) -> np.ndarray:
        found = self.target.probabilities(self.scale * self.logits)
        return found[..., 1] if isinstance(self.target, Tags) else found

    def _labels(self, classes: np.ndarray) -> np.ndarray:
        predicted = self.target.predict(self.logits)
        if isinstance(self.target, Tags):
            return _ragged([classes[row == 1].tolist() for row in predicted])
        if isinstance(self.target, Preference):
            return np.where(self.logits[:, 0] == self.logits[:, 1], _TIE, classes[predicted])
        return classes[predicted]

    def _by_example(self, values: np.ndarray) -> np.ndarray:
        if not isinstance(self.target, Tokens):
            return values
        return _ragged(np.split(values, (self.places >= 0).sum(1).cumsum()[:-1]))


def _numbers(
    prefix: str, names: Sequence[str], values: np.ndarray
) -> list[tuple[str, Sequence[object]]]:
    return [
        (f"{prefix}_{name}", [float(f"{x:.9g}") for x in column])
        for name, column in zip(names, values.T, strict=True)
    ]


def _ragged(items: Sequence[object]) -> np.ndarray:
    """One item for each example, even if they happen to have one length."""
    return np.fromiter(items, object, len(items))
