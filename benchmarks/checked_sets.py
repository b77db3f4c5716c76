"""The data sets of checked_rows.py, and the checks that are drawn on them."""

import dataclasses
import functools
import pathlib
from typing import Any, NamedTuple

import noise_cells
import numpy as np
import pandas as pd

import robust_clip as rc
from robust_clip._src.randomness import stream
from robust_clip.data.features import pipeline
from robust_clip.data.reading import Reading

# The constants of the method were chosen on the first three, and on Banking77 with made-up noise.
DESIGN = ("agnews", "music", "polarity")
SET_ASIDE = ("yoruba", "cifar10n worst", "cifar10n aggregate", "digit pairs")
_MOST_ROWS = 5000
_STEMS = {
    "agnews": "text/agnews",
    "yoruba": "text/yoruba",
    "music": "crowd/music",
    "polarity": "crowd/polarity",
}
_NO_FEATURES = ["label", "clean_label", "majority_label", "item"]


class Checking(NamedTuple):
    """How many rows are checked; and how: at `random`, with a tenth `wrong`, or as `suspects`."""

    rows: int
    way: str = "random"


@dataclasses.dataclass(frozen=True)
class Problem:
    """`x` and `x_test` are a DataFrame or an array. The test labels are true ones."""

    x: Any
    labels: np.ndarray
    truth: np.ndarray
    x_test: Any
    y_test: np.ndarray

    def data(self, labels: np.ndarray) -> tuple[Any, ...]:
        return self.x, labels, self.x_test, self.y_test

    @functools.cached_property
    def frozen(self) -> "Problem":
        """The same, with any text as an encoder's features."""
        dataset = pipeline.load(self.data(self.labels), reading=Reading(encoder="auto"))
        assert dataset.test
        x, x_test = (split.features(slice(None)) for split in (dataset.train, dataset.test))
        return dataclasses.replace(self, x=x, x_test=x_test)

    def checks(self, checking: Checking, draw: int) -> dict[int, int]:
        random, classes = stream(draw, "checks"), self.truth.max() + 1
        order = random.permutation(len(self.labels))
        rows = (self._suspects if checking.way == "suspects" else order)[: checking.rows]
        found = self.truth[rows]
        if checking.way == "wrong":
            slips = checking.rows // 10
            found[:slips] = (found[:slips] + random.randint(1, classes, slips)) % classes
        return dict(zip(rows.tolist(), found.tolist(), strict=True))

    def mended(self, checks: dict[int, int]) -> np.ndarray:
        labels = self.labels.copy()
        labels[list(checks)] = list(checks.values())
        return labels

    @functools.cached_property
    def _suspects(self) -> np.ndarray:
        """The rows as a judge without checks ranks them."""
        x = self.frozen.x
        run = rc.train(self.frozen.data(self.labels), judge=x, model="linear", epochs=1, quiet=True)
        assert run.suspects is not None
        return run.suspects.row.to_numpy()


def problem(folder: pathlib.Path, name: str, rows: int = _MOST_ROWS, tests: int = 10**6) -> Problem:
    if name in _STEMS:
        train, test = noise_cells.read_splits(folder / _STEMS[name], rows, tests)
        classes = np.unique(train.clean_label)
        x, x_test = (part.drop(columns=_NO_FEATURES, errors="ignore") for part in (train, test))
        labels = (classes.searchsorted(c) for c in (train.label, train.clean_label, test.label))
        given, truth, y_test = labels
        return Problem(x, given, truth, x_test, y_test)
    if name == "digit pairs":
        # A regular mistake among 100 classes: 60% of every fifth class gets the next one's label.
        data = noise_cells.digit_pairs(folder)
        x, x_test = (data[key].reshape(len(data[key]), -1) / 255 for key in ("x_train", "x_test"))
        truth, pairs = data["y_train"][:rows], {k: k + 1 for k in range(0, 100, 5)}
        given = rc.noise.pair(truth, 100, 0.6, 0, pairs)
        return Problem(x[:rows], given, truth, x_test, data["y_test"])
    data = np.load(folder / "cifar10n_embeddings.npz")
    given = data["y_train" if name.endswith("worst") else "y_train_aggregate"][:rows]
    x, x_test = (data[key].astype(np.float32) for key in ("x_train", "x_test"))
    return Problem(x[:rows], given, data["y_train_clean"][:rows], x_test, data["y_test"])


def toy() -> Problem:
    """For --quick."""
    random, truth = stream(0, "toy"), np.arange(400) % 3
    x = pd.DataFrame(2 * np.eye(3)[truth] + random.randn(400, 3)).add_prefix("x")
    given = rc.noise.pair(truth[:300], 3, 0.3, 0)
    return Problem(x[:300], given, truth[:300], x[300:], truth[300:])
