"""Turns the true labels of a sample into rates, with intervals that assume nothing of the noise."""

import bisect
import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError
from robust_clip.audit import arguments
from robust_clip.audit.proportions import Interval, Tally
from robust_clip.audit.sampling import Sample


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What `measure` finds. Each share is of all the labelled rows, not only of the sample.

    Each interval is at 95%. A share of which the sample shows nothing is NaN, from 0 to 1.

    Attributes:
      size: How many checked rows were counted.
      noise_rate: The share of the labels that are wrong.
      model_accuracy: The share of the rows whose true class is the probabilities' best.
      flag_precision: The share of the flagged labels that are wrong.
      flag_recall: The share of the wrong labels that are flagged.
      warnings: What was irregular in the checks, in sentences.

    >>> sample = rc.audit.draw_sample([0, 1] * 2000, np.full((4000, 2), 0.5))
    >>> measured = rc.audit.measure(sample, sample.rows[:100] % 2)
    >>> measured.size, measured.noise_rate, round(measured.noise_rate_interval[1], 2)
    (100, 0.0, 0.03)
    """

    size: int
    noise_rate: float
    noise_rate_interval: Interval
    model_accuracy: float
    model_accuracy_interval: Interval
    flag_precision: float
    flag_precision_interval: Interval
    flag_recall: float
    flag_recall_interval: Interval
    warnings: list[str]
    _wrong: Tally = dataclasses.field(repr=False, compare=False)

    def more_rows_for(self, width: float) -> int:
        """About how many more rows must be checked for the noise rate's interval to be this wide.

        `width` is a share, such as 0.1 for ten points. The rows to come are taken to be like those
        so far, but leaning towards half wrong, which needs the most. So the answer errs high.
        """
        if not 0 <= width <= 1:
            raise InputError(f"width must be from 0 to 1, such as 0.1 for ten points, not {width}.")
        sizes, checked = self._wrong.sizes, self._wrong.checked
        rates = (self._wrong.hits + 1 / 2) / (checked + 1)

        def is_enough(turns: int) -> bool:
            planned = np.clip(turns, checked, sizes)
            hits = self._wrong.hits + (planned - checked) * rates
            low, high = Tally(sizes, planned, hits, planned - hits).interval
            return high - low <= width

        turns = bisect.bisect_left(range(sizes.max()), True, key=is_enough)
        return int(np.clip(turns, checked, sizes).sum()) - self.size


def measure(
    sample: Sample, checked: ArrayLike, *, no_class: ArrayLike | None = None
) -> Measurement:
    """Measures the noise rate, the flags and the model, from the true labels of a sample.

    The noise rate is the stratified mean sum_h (N_h / N) (x_h / n_h), where stratum h has N_h of
    the N rows, and x_h of the n_h that were checked are wrong. The other shares are ratios of such
    sums. The intervals hold whatever the model and the noise, if the checks themselves are right.

    Args:
      sample: From `draw_sample`.
      checked: The true labels of `sample.rows`, or of its first so many. None, NaN or -1 is a row
        that was not checked. Nothing after it counts, since people skip the hard rows.
      no_class: For each of `checked`, whether the row belongs to none of the classes. Its label and
        the model are then both wrong, whatever `checked` has for it.

    References:
      Korn and Graubard (1998), Confidence intervals for proportions with small expected number of
      positive counts estimated from survey data. Survey Methodology 24.

      Fay and Feuer (1997), Confidence intervals for directly standardized rates: a method based on
      the gamma distribution. Statistics in Medicine 16.

    >>> truth = np.arange(3000) % 3
    >>> labels = np.where(np.arange(3000) < 600, (truth + 1) % 3, truth)
    >>> sample = rc.audit.draw_sample(labels, 0.1 + 0.7 * np.eye(3)[truth])
    >>> measured = rc.audit.measure(sample, truth[sample.rows])
    >>> low, high = measured.noise_rate_interval
    >>> low < 0.2 < high < low + 0.1, measured.model_accuracy
    (True, 1.0)
    """
    truth, warnings = _first_part(sample, checked, no_class)
    size, sizes = len(truth), sample.stratum_sizes
    wrong, flagged = truth != sample.given[:size], sample.flagged[:size]

    def count(which: np.ndarray) -> np.ndarray:
        return np.bincount(sample.strata[:size][which], minlength=len(sizes))

    def tally(hits: np.ndarray, misses: np.ndarray, *possible: np.ndarray) -> Tally:
        return Tally(sizes, count(np.ones(size, bool)), count(hits), count(misses), *possible)

    has_flags, has_others = sample.stratum_flags > 0, sample.stratum_flags < sizes
    noise = tally(wrong, ~wrong)
    accuracy = tally(truth == sample.predicted[:size], truth != sample.predicted[:size])
    precision = tally(flagged & wrong, flagged & ~wrong, has_flags, has_flags)
    recall = tally(wrong & flagged, wrong & ~flagged, has_flags, has_others)
    return Measurement(
        size=size,
        noise_rate=noise.share,
        noise_rate_interval=noise.interval,
        model_accuracy=accuracy.share,
        model_accuracy_interval=accuracy.interval,
        flag_precision=precision.share,
        flag_precision_interval=precision.interval,
        flag_recall=recall.share,
        flag_recall_interval=recall.interval,
        warnings=warnings,
        _wrong=noise,
    )


def _first_part(
    sample: Sample, checked: ArrayLike, no_class: ArrayLike | None
) -> tuple[np.ndarray, list[str]]:
    """The true classes up to the first gap, with one past the last for no class; and a warning."""
    count = len(sample.classes)
    truth = arguments.as_indices(checked, sample.classes, count, "checked")
    if len(truth) > len(sample.rows):
        raise InputError(
            f"checked has {len(truth):,} labels, and the sample only {len(sample.rows):,} rows. "
            "Give the true labels of sample.rows, in that order."
        )
    if no_class is not None:
        if np.shape(no_class) != truth.shape:
            raise InputError("no_class must have True or False for each label in checked.")
        truth = np.where(no_class, count, truth)
    size = int(np.append(truth, arguments.NO_LABEL).argmin())
    if not (later := np.count_nonzero(truth[size:] >= 0)):
        return truth[:size], []
    return truth[:size], [
        f"Row {sample.rows[size]} was skipped, so the checks after it are not counted: {later:,}. "
        "A sample is only random if no row is left out for being hard."
    ]
