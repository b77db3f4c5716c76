"""Divides a run's rows among training, testing, validation and calibration."""

import numpy as np

from robust_clip._src.notes import Note
from robust_clip._src.randomness import stream
from robust_clip.data import splits
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.features.featuriser import Featurised
from robust_clip.data.pictures import damage
from robust_clip.experiment.checks import Checks
from robust_clip.experiment.loading import Loaded
from robust_clip.experiment.related_rows import AUTOMATIC, ROW_BY_ROW, Related
from robust_clip.experiment.settings import Settings
from robust_clip.targets import Target
from robust_clip.training.job import rows_to_hold_out

_TEST_SHARE = 0.2


def with_groups(
    settings: Settings, dataset: Featurised, loaded: Loaded, notes: list[Note]
) -> tuple[Settings, Related | None]:
    """Settles --group, and finds the rows that the test and validation splits keep together."""
    related, group = None, settings.reading.group
    if group != ROW_BY_ROW and (dataset.test is None or settings.validation_fraction):
        related = loaded.related(settings.first_rows)
        notes += [related.note] if related else []
    if group in ((), AUTOMATIC):
        # If nothing was found, this is the run that --group=none gives, and is pooled with it.
        group = AUTOMATIC if related or dataset.featuriser.groups else ROW_BY_ROW
    return settings.with_values(settings.values | {"group": group}), related


def groups_of(related: Related | None, split: Split) -> np.ndarray | None:
    return related.codes[split.rows] if related else None


def train_and_test(
    settings: Settings, dataset: Dataset, target: Target, related: Related | None, notes: list[Note]
) -> tuple[Split, Split]:
    clean, test, seed = dataset.train, dataset.test, settings.seed
    if test is None:
        strata, groups = target.strata(clean.labels), groups_of(related, clean)
        kept, held = splits.hold_out(strata, _TEST_SHARE, stream(seed, "test"), groups)
        clean, test = clean.take(kept), clean.take(held)
        share = "about a fifth, in whole groups" if related else "a stratified fifth"
        notes.append(
            f"The data has no test split, so {share} ({len(test):,} of "
            f"{len(dataset.train):,} examples, chosen by --seed) is held out for testing."
        )
    if settings.test_size:
        test = splits.balanced_sample(test, settings.test_size, stream(seed, "test sample"))
    if settings.imbalance:
        clean = splits.long_tail(clean, settings.imbalance, stream(seed, "imbalance"))
    return clean, test


def train_and_validation(
    settings: Settings,
    dataset: Dataset,
    target: Target,
    train: Split,
    related: Related | None,
    checked: Checks | None,
    notes: list[Note],
) -> tuple[np.ndarray, Split | None]:
    """The places in `train` that are learnt from, and the validation split."""
    kept, validation, groups = np.arange(len(train)), dataset.validation, groups_of(related, train)
    if settings.validation_fraction and checked:
        kept, held = checked.hold_out(train, target, settings, groups, notes)
        validation = checked.mended(train.take(held))
    elif share := settings.validation_fraction:
        random = stream(settings.seed, "validation")
        kept, held = splits.hold_out(target.strata(train.labels), share, random, groups)
        validation = train.take(held)
    return (kept[~checked.dropped[train.rows[kept]]] if checked else kept), validation


def for_calibration(
    settings: Settings, target: Target, train: Split, loaded: Loaded, notes: list[Note]
) -> tuple[int, ...]:
    related = None if settings.reading.group == ROW_BY_ROW else loaded.related(settings.first_rows)
    strata, random = target.strata(train.labels), stream(settings.seed, "calibration")
    held = rows_to_hold_out(strata, random, groups_of(related, train))
    if held.size:
        held = held[np.isin(train.rows[held], damage.readable(train.take(held))[0].rows)]
        notes.append(
            f"{len(held):,} training examples are not learnt from, but calibrate the "
            "probabilities. --nocalibrate trains on them too."
        )
    else:
        notes.append("No training example can be spared, so the probabilities are not calibrated.")
    return tuple(held.tolist())
