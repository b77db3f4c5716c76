"""A table with a column of labels: delimited text, JSON Lines, Parquet or xlsx."""

import dataclasses

from robust_clip._src.errors import InputError, listing
from robust_clip.data import labels as label_texts
from robust_clip.data import soft_labels
from robust_clip.data.dataset import Dataset, Layout, Unnamed
from robust_clip.data.datasets import Request
from robust_clip.data.tables import label_column, table_files
from robust_clip.data.tables.table import Table


def load(request: Request) -> Dataset:
    if not request.labelled:
        return Dataset.without_labels(_new_rows(request), [])
    if request.split:
        table = table_files.open_table(request.path, request.label_names, request.reading)
        return to_split(table, request)
    table = table_files.open_table(request.path, [request.label or "label"], request.reading)
    return to_dataset(table, request.label or table.usual_label, request.clean_label)


def to_dataset(table: Table, label: str, clean_label: str | None = None) -> Dataset:
    """Reads the labels from one column, and keeps all the others as they are."""
    given = label_column.find(table, label)
    if given is None:
        are_pairs = table.find("chosen") and table.find("rejected")
        hint = " For preference pairs, give `train` --target=preference." if are_pairs else ""
        raise table.lacks(label, f"Name the label column with --label.{hint}")
    header = given.header
    clean = label_column.find(table, clean_label, reserved=[header]) if clean_label else None
    if clean_label and not clean:
        raise table.lacks(clean_label, "--clean_label names the column of true labels.")
    labels, truth, classes, notes = label_texts.encode_with_truth(
        given.texts,
        clean.texts if clean else [],
        f"Column {header!r} of {table.source}",
        table.place,
        soft_labels.names(given.shares),
    )
    taken = {*given.columns, *(clean.columns if clean else ())}
    rest = {name: column for name, column in table.columns.items() if name not in taken}
    if not rest:
        raise InputError(f"{table.source} has no column to learn from.")
    store, unnamed = dataclasses.replace(table, columns=rest, notes=[]), None
    if table.unnamed:
        unnamed = Unnamed(list(table.columns), list(rest))
        notes.append(f"The labels are in {header}.")
    layout = Layout("table", label=header, unnamed=unnamed)
    dataset = Dataset.of(store, labels, classes, table.notes + notes, layout)
    if clean:
        dataset = dataset.with_truth(truth, f"Column {clean.header!r} of {table.source}")
    return dataset.with_shares(given.shares)


def to_split(table: Table, request: Request) -> Dataset:
    """The test or validation split of other data, as the only one of a data set."""
    names, trained = request.label_names, request.layout
    if table.unnamed and trained.unnamed:
        if len(table.columns) != len(trained.unnamed.all):
            raise InputError(
                f"{table.source} has {len(table.columns)} columns and no header, so it needs the "
                f"same {len(trained.unnamed.all)} as the training data, in their order."
            )
        names = [*names, str(trained.label)]
    given = next(filter(None, (label_column.find(table, name) for name in names)), None)
    if given is None:
        raise table.lacks(
            trained.label or names[-1],
            f"The {request.split} split needs its labels in that column.",
        )
    if (header := given.header) != trained.label:
        table.notes.append(f"The {request.split} labels are in {header!r}.")
    labels, classes = label_texts.as_written(given.texts)
    taken = {*given.columns, *names}
    rest = {name: cells for name, cells in table.columns.items() if name not in taken}
    if not rest:
        raise InputError(f"{table.source} has only labels. It needs the training data's columns.")
    store = dataclasses.replace(table, columns=rest, notes=[])
    return Dataset.of(store, labels, classes, table.notes, Layout("table", label=header))


def _new_rows(request: Request) -> Table:
    """With no header, they have all the training table's columns in order, or just its features."""
    reading, unnamed, columns = request.reading, request.layout.unnamed, list(request.columns)
    if unnamed and reading.header is None:
        reading = dataclasses.replace(reading, header=False)
    table = table_files.open_table(request.path, columns, reading)
    if reading.header is not False:
        return table
    unnamed = unnamed or Unnamed(columns, columns)
    for names in (unnamed.all, unnamed.features):
        if len(names) == len(table.columns):
            return table.with_columns(dict(zip(names, table.columns.values(), strict=True)))
    raise InputError(
        f"{table.source} has {len(table.columns)} columns and no header, so it needs exactly "
        f"these, in order: {listing(unnamed.features)}."
    )
