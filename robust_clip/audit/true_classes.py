"""Each row's probabilities of its true class, from labels, a model, and a few checked rows."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, log_notes
from robust_clip.audit import arguments, judge
from robust_clip.audit.arrays import rows_to_one

# True labels by row number, or one for each row with None where it was not checked.
Checks: TypeAlias = Mapping[int, Any] | ArrayLike


def posterior(
    labels: ArrayLike,
    probabilities: ArrayLike,
    checked: Checks | None = None,
    *,
    classes: ArrayLike | None = None,
) -> np.ndarray:
    """Each row's probabilities of its true class, [rows, classes], to train on or to rank by.

    With no checks, it is Bayes' rule: P(k) is proportional to p_k T[k, label], where p is the
    model's probabilities, calibrated, and T says how often each class is given each label. That
    cannot see a mistake which people make regularly, since the model has learnt it too. Checked
    rows show such mistakes. With z the centred log of p, and y the one-hot label, log P gains

        a log p + b y + bias + z A + y B,

    which is fitted to them. A checked row itself gets the class that it was found to have.

    Args:
      labels: Each row's column of `probabilities`, or -1 for no label; or one of `classes`.
      probabilities: [rows, classes], each row from a model that was not trained on it.
      checked: The true label of some rows, by row number from 0; or a label or None for each row.
        The rows may be random or suspects. Include those whose label proved right.
      classes: The label of each column, as in a scikit-learn model's `classes_`.

    Here a third of class 0 is labelled 1, and the model has learnt that mistake.

    >>> truth = np.arange(900) % 2
    >>> odd_looking = (truth == 0) & (np.arange(900) % 3 == 0)
    >>> labels = np.where(odd_looking, 1, truth)
    >>> chance_of_1 = np.where(odd_looking, 0.7, np.where(truth == 1, 0.99, 0.01))
    >>> checked = {row: truth[row] for row in range(60)}
    >>> float(np.mean(rc.audit.posterior(labels, chance_of_1, checked).argmax(1) == truth))
    1.0
    """
    p = arguments.as_probabilities(probabilities, classes)
    given = arguments.as_indices(labels, classes, p.shape[1])
    if len(given) != len(p):
        raise InputError(f"probabilities has {len(p):,} rows, so labels needs as many.")
    if len(np.unique(given[given >= 0])) < 2:
        raise InputError("labels must have at least two classes.")
    names = np.arange(p.shape[1]) if classes is None else np.asarray(classes)
    found = judge.of_logits(arguments.log_of(p), given, by_row(checked, names, len(p)))
    log_notes(map(Caution, found.warnings()))
    return rows_to_one(found.targets().astype(np.float64))


def by_row(checked: Checks | None, names: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` rows, the place in `names` of its checked label, or NO_LABEL."""
    truth = np.full(size, arguments.NO_LABEL)
    index = {name: place for place, name in enumerate(arguments.as_values(names))}
    for row, label in items_of(checked, size):
        if label not in index and label != arguments.NO_LABEL:
            raise InputError(
                f"checked gives row {row} the label {label!r}, which is none of the classes "
                f"{listing(map(repr, index))}."
            )
        truth[row] = index.get(label, arguments.NO_LABEL)
    return truth


def items_of(checked: Checks | None, size: int) -> list[tuple[int, object]]:
    """The rows that a caller has checked, and their labels. None or NaN is no check."""
    pairs: Iterable[tuple[object, object]]
    if checked is None:
        pairs = ()
    elif not isinstance(checked, Mapping) and np.shape(checked) == (size,):
        pairs = enumerate(arguments.as_values(checked))
    elif hasattr(checked, "items"):
        pairs = checked.items()
    else:
        raise InputError(
            "checked must map row numbers to true labels, as in {17: 'cat'}; or have a label or "
            f"None for each of the {size:,} rows."
        )
    found: dict[int, object] = {}
    for row, value in pairs:
        if isinstance(row, bool) or not isinstance(row, int | np.integer) or not 0 <= row < size:
            raise InputError(f"checked names row {row}, but rows are numbered 0 to {size - 1:,}.")
        if np.ndim(np.asarray(value, object)):
            raise InputError(f"checked must give row {row} one label, not {value!r}.")
        (label,) = arguments.as_values(np.asarray(value, object))
        if label is not None and found.setdefault(int(row), label) != label:
            raise InputError(f"checked gives row {row} both {found[int(row)]!r} and {label!r}.")
    return list(found.items())
