"""Makes features of preference pairs: those of each distinct item, by an ordinary featuriser."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pandas as pd

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data.dataset import Dataset, Examples, Pairs, Split
from robust_clip.data.datasets.preference import PROMPT, SIDES
from robust_clip.data.features import media, roles
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.reading import Reading
from robust_clip.data.sequences import Sequences
from robust_clip.data.tables.table import Table, text_series

# The column of a table of items that holds the chosen or the rejected text.
RESPONSE = "response"


def items_of(examples: Examples) -> tuple[Examples, np.ndarray]:
    """The distinct items, and which two each row has. A text with another prompt is another."""
    if isinstance(examples, Pairs):
        return examples.items, examples.index
    assert isinstance(examples, Table)
    texts = {RESPONSE: np.stack([examples.columns[side].to_numpy(object) for side in SIDES], 1)}
    if PROMPT in examples.columns:
        texts = {PROMPT: examples.columns[PROMPT].to_numpy(object).repeat(2)} | texts
    frame = pd.DataFrame({name: cells.ravel() for name, cells in texts.items()})
    index = frame.groupby(list(texts), sort=False).ngroup().to_numpy()
    firsts = np.unique(index, return_index=True)[1]
    columns = {name: text_series(cells.ravel()[firsts]) for name, cells in texts.items()}
    return Table(examples.source, columns, examples.lines, rows=firsts // 2), index.reshape(-1, 2)


def text_codes(items: Table, name: str) -> np.ndarray:
    """A number for each item, the same wherever this column has the same text, or none."""
    return pd.factorize(items.columns[name].str.strip())[0]


def as_items(raw: Dataset, reading: Reading) -> tuple[Dataset, Reading]:
    """The training store's items as a data set with nothing to learn, and how to read it."""
    items, _ = items_of(raw.examples)
    dataset = Dataset(Split.whole(items, np.zeros(items.shape[0])), None, (), layout=raw.layout)
    if not isinstance(items, Table):
        return dataset, reading
    # These name columns of the pairs' table.
    of_pairs = dict.fromkeys(("id", "ignore", "group", "weight", "categorical"), ())
    ignored = roles.declared(
        dataclasses.replace(raw.train.store_as(Table), notes=[]), reading
    ).ignored
    prompts = items.columns[PROMPT].tolist() if PROMPT in items.columns else []
    has_prompt = PROMPT not in ignored and any(map(str.strip, prompts))
    text = (PROMPT, RESPONSE) if has_prompt else (RESPONSE,)
    items = items.with_columns({name: items.columns[name] for name in text})
    dataset = dataclasses.replace(dataset, train=Split.whole(items, dataset.train.labels))
    return dataset, dataclasses.replace(reading, text=text, **of_pairs)  # type: ignore[arg-type]


def featurise(
    raw: Dataset, reading: Reading, fit: Callable[[Dataset, Reading], Featurised]
) -> Featurised:
    """`fit` makes the features of the items."""
    of_items, table = fit(*as_items(raw, reading)), raw.examples
    featuriser, notes = of_items.featuriser, list(of_items.notes)
    store = Pairs(of_items.train.store, items_of(table)[1])
    if isinstance(table, Table):
        notes.insert(
            0,
            f"The {len(table):,} pairs have {store.items.shape[0]:,} distinct texts. Each is read "
            f"as a row, in a column {RESPONSE!r}.",
        )
        declared = roles.declared(dataclasses.replace(table, notes=[]), reading)
        others = [name for name in table.columns if name not in (PROMPT, *SIDES)]
        free = [name for name in others if name not in declared.left_out]
        id_column = declared.id_column(free)
        featuriser = dataclasses.replace(featuriser, id_column=id_column, groups=declared.groups)
        notes += [f"These columns are no features: {listing(map(repr, free))}."] if free else []
        notes += _on_cuts(store, raw.train.rows, table)
    of_pairs = functools.partial(transform, featuriser)
    found = Featurised.from_raw(raw, featuriser, store, of_pairs, notes)
    return dataclasses.replace(found, ids=media.ids_of(table, featuriser.id_column))


def transform(featuriser: Featuriser, examples: Examples, notes: list[Note], source: str) -> Pairs:
    """As `Featuriser.transform`, for pairs of what the featuriser reads."""
    if isinstance(examples, Table) != bool(featuriser.columns):
        raise InputError(f"{source} does not hold pairs in the form that the training data did.")
    needs_prompt = PROMPT in featuriser.names("text")
    if needs_prompt and isinstance(examples, Table) and PROMPT not in examples.columns:
        raise examples.lacks(PROMPT, "The model was trained with it.")
    items, index = items_of(examples)
    return Pairs(featuriser.transform(items, notes, source), index)


def _on_cuts(store: Pairs, rows: np.ndarray, table: Table) -> list[Note]:
    if not isinstance(ids := store.items, Sequences):
        return []
    full = rows[(ids.lengths[store.index[rows]] >= ids.length).all(1)]
    same = [row for row in full if np.array_equal(*ids[store.index[row]])]
    note = (
        f"The two texts differ only after --max_length in {len(same):,} pairs, which so teach "
        f"nothing: {table.place(same)}. Put the start that they share in a column `prompt`."
    )
    return [Caution(note)] if same else []
