"""Single runs for the label-noise benchmarks. Each result is kept, so a benchmark resumes."""

import functools
import hashlib
import io
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import stats
from scripting import Experiment, TrainingFlags
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mutual_info_score

import robust_clip as rc
from robust_clip._src.errors import DivergenceError
from robust_clip.data.dataset import Split
from robust_clip.experiment import loading, task, train
from robust_clip.experiment.settings import Settings
from robust_clip.methods._protocol import Predict
from robust_clip.methods.forward import anchors
from robust_clip.runs import storage

# Flags of `train`, by name. The key "way" may name one of `Runs`' other ways to get a result.
Keywords = dict[str, Any]
# Accuracies in percent, by split, and perhaps these measures of the test split.
Scores = dict[str, float]
OTHER_MEASURES = ("balanced_accuracy", "log_loss", "calibration_error")
# An npz whose x_train and x_test are texts. A CSV could not keep the data's own test split.
TEXTS = ".texts.npz"


class NotRunError(Exception):
    """With --notrain, a run that has no result yet."""


class Runs:
    """Trains what it has not trained before."""

    def __init__(self, experiment: Experiment[TrainingFlags]) -> None:
        self._folder, self._may_train = experiment.workdir / "scores", experiment.flags.train
        self._read = functools.lru_cache(2)(loading.read)

    def scores(self, settings: Keywords) -> Scores:
        path = self._path(settings, "json")
        if not path.exists():
            if not self._may_train:
                raise NotRunError
            ways: dict[str, Callable[[Keywords], Scores]] = {
                "train": self._train,
                "logistic": self._logistic,
                "forward": self._forward,
                "equal information": self._equal_information,
            }
            flags = dict(settings)
            storage.write(path, json.dumps(ways[flags.pop("way", "train")](flags)))
        return json.loads(path.read_text())

    def _path(self, settings: Keywords, extension: str) -> storage.Folder:
        text = json.dumps(settings, sort_keys=True, default=repr)
        return self._folder / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.{extension}"

    def _prepare(self, settings: Keywords) -> task.Task:
        if (source := settings["dataset"]).endswith(TEXTS):
            settings = settings | {"dataset": _with_tables(source)}
        as_in_the_papers = {"group": "none", "calibrate": False}
        return task.prepare(Settings.of(**as_in_the_papers | settings), self._read)

    def _train(self, settings: Keywords) -> Scores:
        try:
            result = train.train(self._prepare(settings), None).result
        except DivergenceError:
            return {"test": 0.0, "validation": 0.0, "selected_test": 0.0}
        splits = ("test", "validation", "selected_test")
        found = {s: 100 * result[f"{s}_accuracy"] for s in splits if f"{s}_accuracy" in result}
        return found | {name: result[f"test_{name}"] for name in OTHER_MEASURES}

    def _logistic(self, settings: Keywords) -> Scores:
        """scikit-learn's, on the features that a network would get."""
        row_weight, model = settings.pop("C"), LogisticRegression(max_iter=500)
        ready = self._prepare(settings)

        def examples(split: Split) -> tuple[np.ndarray, np.ndarray]:
            x = ready.scaling.on_host(split.features(slice(None)).astype(np.float32))
            return x.reshape(len(split), -1), split.labels

        model.fit(*examples(ready.train), sample_weight=row_weight)  # The same as its old C.
        splits = {"test": ready.test, "validation": ready.validation}
        return {name: 100 * model.score(*examples(s)) for name, s in splits.items() if s}

    def _forward(self, settings: Keywords) -> Scores:
        """As Patrini et al. do: a first network gives the matrix, and a second trains afresh."""
        path, first = self._path(settings, "npy"), _Anchors()
        epochs = settings.pop("first_epochs")
        self._train(settings | {"method": first, "epochs": epochs})
        np.save(buffer := io.BytesIO(), first.matrix())
        storage.write(path, buffer.getvalue())
        return self._train(settings | {"method": "forward", "transition": str(path)})

    def _equal_information(self, settings: Keywords) -> Scores:
        """Cross-entropy on right labels, but only so many as hold what the noisy ones do."""
        ready = self._prepare(settings)
        truth = ready.truth(ready.train)
        share = mutual_info_score(truth, ready.train.labels) / stats.entropy(np.bincount(truth))
        clean = {"noise": None, "noise_rate": None, "clean_label": None}
        clean |= {"label": settings.get("clean_label") or settings.get("label")}
        return self._train(settings | clean | {"train_size": round(share * len(truth))})


@functools.lru_cache(2)
def _with_tables(path: str) -> str:
    arrays = dict(np.load(path))
    tables = {name: pd.DataFrame({"text": arrays[name]}) for name in ("x_train", "x_test")}
    return Settings.of(dataset=arrays | tables).dataset


class _Anchors:
    """Cross-entropy, which keeps the last epoch's predictions in evaluation mode."""

    gives_margins = True

    def __init__(self) -> None:
        self._supervised, self._logits = rc.methods.Supervised(), np.zeros((0, 0))

    def __getattr__(self, name: str) -> object:
        return getattr(self._supervised, name)

    def end_epoch(self, predict: Predict, epoch: int, state: tuple[()]) -> tuple[()]:
        self._logits = predict()
        return state

    def matrix(self) -> np.ndarray:
        p = jax.nn.softmax(self._logits)
        matrix = np.asarray(anchors(p), np.float64)
        return matrix / matrix.sum(1, keepdims=True)
