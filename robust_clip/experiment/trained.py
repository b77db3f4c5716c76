"""A finished `train` or `fit`, from memory or from its workdir, ready to predict."""

import functools
import io
import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import log_notes
from robust_clip.data.features import pipeline
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.hints import NO_HINTS, Hints
from robust_clip.experiment import assembly
from robust_clip.experiment.settings import Settings
from robust_clip.models import MODELS
from robust_clip.reports import exports
from robust_clip.runs import checkpoints, storage
from robust_clip.runs.access import ANYONE, Access
from robust_clip.runs.run_directory import Record, RunDirectory
from robust_clip.training import classifier
from robust_clip.training.progress import Arrays, unflatten

if TYPE_CHECKING:
    import pandas as pd

# Which weights a run can be asked for, and the flags that made it keep them.
WEIGHTS = {
    "last": "",
    "ema": "--ema",
    "selected": "--validation_fraction",
    "selected_ema": "--ema and --validation_fraction",
}


class Run:
    """A trained model and what was measured of it. `rc.train`, `rc.sweep` and `rc.load` give these.

    Attributes:
      result: The final metrics, as in result.json.
      history: A dictionary of metrics for each epoch; for a `fit`, one for each candidate.
      config: Every setting, after defaults, by the name of its flag.
      workdir: Where it is stored, or None.

    >>> x = np.linspace(-1, 1, 60)[:, None]
    >>> y = np.where(x[:, 0] > 0, "high", "low")
    >>> run = rc.train(dataset=(x, y), model="linear", learning_rate=0.3, quiet=True)
    >>> run.predict([[0.8], [-0.8]]).tolist(), run.result["test_accuracy"] > 0.9
    (['high', 'low'], True)
    """

    def __init__(
        self,
        description: Record,
        result: Record,
        history: list[Record],
        model: Any = None,
        directory: RunDirectory | None = None,
        arrays: Arrays | None = None,
        tables: Mapping[str, str] | None = None,
    ) -> None:
        self.result, self.history, self.config = result, history, description["config"]
        self.workdir = directory and directory.path
        self._description, self._data, self._model = description, description["data"], model
        self._arrays, self._tables = arrays, tables or {}
        self._predictors: dict[str, Any] = {}

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns, as numbers if they were so."""
        names = self._data["classes"]
        if not self._data["encoding"].get("text_labels"):
            readings: dict[str, Callable[[str], Any]] = {
                r"0|-?[1-9]\d{,17}": int,
                r"-?(0|[1-9]\d*)(\.\d*[1-9])?": float,
                "True|False": "True".__eq__,
            }
            for pattern, read in readings.items():
                if all(re.fullmatch(pattern, name) for name in names):
                    return np.array([read(name) for name in names])
        return np.array(names)

    @property
    def variables(self) -> dict[str, Any]:
        """The last step's `params` and `batch_stats`, for use with the Flax module itself."""
        if self._description["command"] == "fit":
            raise InputError("A fit blends many networks, so it has no one set of variables.")
        return self._predictor("last").weights

    @functools.cached_property
    def examples(self) -> "pd.DataFrame | None":
        """With `example_history`, a row for each training example; otherwise None."""
        return self._table("examples.csv")

    @functools.cached_property
    def suspects(self) -> "pd.DataFrame | None":
        """The labels, likeliest error first, from `fit` or a method that judges them; or None."""
        return self._table("suspects.csv")

    def predict_logits(self, x: Any, weights: str = "last") -> np.ndarray:
        """The model's raw outputs, for an array, a DataFrame, or anything that --dataset names."""
        return self._logits(x, None, weights)[0]

    def predict_proba(self, x: Any, weights: str = "last") -> np.ndarray:
        """Each class's probability: the softmax of `predict_logits` times the run's `logit_scale`.

        A run whose `calibrated_to` is None has no such scale. After clipping or a symmetric loss,
        its values rank the classes but are not probabilities.
        """
        return self._scores(x, None, weights)[0]

    def predict(self, x: Any, weights: str = "last") -> np.ndarray:
        """The likeliest label of each example. `weights` is as for `robust-clip predict`."""
        return self.classes[self.predict_proba(x, weights).argmax(1)]

    def __repr__(self) -> str:
        shown = {k: self.config.get(k) for k in ("dataset", "model", "method", "loss", "clip")}
        shown["test_accuracy"] = self.result.get("test_accuracy")
        return f"Run({', '.join(f'{k}={v!r}' for k, v in shown.items() if v is not None)})"

    @property
    def _access(self) -> Access:
        return RunDirectory(self.workdir).access if self.workdir else ANYONE

    def _scores(
        self, x: Any, data_dir: str | None, weights: str, hints: Hints = NO_HINTS
    ) -> tuple[np.ndarray, pipeline.Ids]:
        from scipy import special  # noqa: PLC0415 - the first training step need not wait for it.

        logits, ids = self._logits(x, data_dir, weights, hints)
        return special.softmax(self._logit_scale(weights) * logits, axis=1), ids

    def _logit_scale(self, weights: str) -> float:
        return self.result.get("logit_scale" if weights == "last" else f"{weights}_logit_scale", 1)

    def _logits(
        self, x: Any, data_dir: str | None, weights: str, hints: Hints = NO_HINTS
    ) -> tuple[np.ndarray, pipeline.Ids]:
        x = os.fspath(x) if isinstance(x, os.PathLike) else x
        predictor, shape = self._predictor(weights), tuple(self._data["example_shape"])
        split, notes, ids = pipeline.load_features(
            x, data_dir, self._data["encoding"], shape, hints
        )
        log_notes(notes)
        return predictor.logits(split), ids

    def _predictor(self, weights: str) -> Any:
        if weights not in WEIGHTS:
            raise InputError(f"weights must be one of {', '.join(WEIGHTS)}, not {weights!r}.")
        prefix = "" if weights == "last" else f"{weights}_"
        if prefix and f"{prefix}test_accuracy" not in self.result:
            raise InputError(
                f"--weights={weights} needs a model from `train` with {WEIGHTS[weights]}, and "
                f"{self.workdir or 'this run'} has none."
            )
        if weights not in self._predictors:
            if self.workdir and self._description["command"] == "fit":
                from robust_clip.fit.ensemble import Ensemble  # noqa: PLC0415 - slow to import.

                self._predictors[weights] = Ensemble.load(self.workdir)
            else:
                self._predictors[weights] = self._classifier(prefix)
        return self._predictors[weights]

    def _classifier(self, prefix: str) -> classifier.Classifier:
        stored = self.config["model"]
        is_ours = stored in MODELS or "pretrained" in self._data["encoding"]
        if self._model is None and not is_ours:
            raise InputError(
                f"{self.workdir} was trained with your own model, {stored}, and opening a workdir "
                f"never imports code. Name it again: --model={stored}, or in Python "
                "rc.load(workdir, model=...)."
            )
        lists = {k: tuple(v) for k, v in self.config.items() if isinstance(v, list)}
        settings = self.config | lists | {"model": self._model or stored}
        model = assembly.model(settings, self._data, self._description.get("networks", 1))
        if self._arrays is None and self.workdir:
            saved = checkpoints.restore(self.workdir / "checkpoints")
            if saved is None or saved[1]["step"] != self.result["steps"]:
                raise InputError(f"The final checkpoint of {self.workdir} is missing or damaged.")
            self._arrays = saved[0]
        name, shapes = (
            prefix.rstrip("_"),
            classifier.shapes(model, tuple(self._data["example_shape"])),
        )
        found = unflatten({name: shapes} if name else shapes, self._arrays or {})
        scaling, threshold = (
            Scaling.from_json(self._data["scaling"]),
            self.result.get(f"{prefix}threshold"),
        )
        return classifier.Classifier(
            model, found[name] if name else found, scaling, threshold or 0.0
        )

    def _table(self, name: str) -> "pd.DataFrame | None":
        import pandas as pd  # noqa: PLC0415 - slow to import.

        text = self._tables.get(name)
        if text is None and self.workdir and (self.workdir / name).exists():
            text = (self.workdir / name).read_text(encoding="utf-8")
        if text is None:
            return None
        written = map(exports.inert, self._data["classes"])
        label_of = dict(zip(written, self.classes.tolist(), strict=True))
        labels = dict.fromkeys(("given_label", "clean_label", "suggested_label"), label_of.get)
        return pd.read_csv(
            io.StringIO(text), converters=labels, keep_default_na=False, na_values=""
        )


def load(workdir: str | os.PathLike[str], model: Any = None) -> Run:
    """Opens the workdir of a finished `train` or `fit`.

    Args:
      workdir: The folder, or one run's folder within a sweep.
      model: If the run used a model of your own, that model or its `module:name`, in order to
        predict. Code that a workdir merely names is never imported.

    >>> run = rc.load(workdir)  # doctest: +SKIP
    """
    directory = RunDirectory(storage.as_folder(workdir))
    stored = directory.description()
    if stored is None or stored.get("command") not in ("train", "fit"):
        raise InputError(
            f"{directory.path} holds no model. Give the --workdir of a fit or train command, or "
            "one run's folder within a sweep."
        )
    result = directory.result()
    if result is None:
        raise InputError(f"The run in {directory.path} has not finished. Run its command again.")
    named = Settings.of(model=model).user_model
    return Run(stored, result, directory.history(), named, directory)


def predictions_csv(
    run: Run,
    source: str,
    data_dir: str | None = None,
    weights: str = "last",
    hints: Hints = NO_HINTS,
) -> str:
    """CSV text with a row for each example, in order: `prediction`, then `p_CLASS` per class."""
    (scores, ids), classes = run._scores(source, data_dir, weights, hints), run._data["classes"]
    rows = [["prediction", *(f"p_{name}" for name in classes)]] + [
        [classes[row.argmax()], *(float(f"{p:.9g}") for p in row)] for row in scores
    ]
    if ids:  # A folder has no order that a user could line these rows up with.
        rows = [[*row, name] for row, name in zip(rows, [ids[0], *ids[1]], strict=True)]
    return exports.as_csv(rows)
