"""A whole table as features: its plain columns, then any embeddings, then sparse text."""

# Text and pictures need libraries that other tables need not wait for.
# ruff: noqa: PLC0415

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data.dataset import Dataset, Examples, MixedRows, Rows
from robust_clip.data.features import columns, embedding, leaks, media, roles
from robust_clip.data.features.encoders import Encoder
from robust_clip.data.features.featuriser import Column, Featurised, Featuriser
from robust_clip.data.pictures import pixels
from robust_clip.data.pictures.files import Pictures
from robust_clip.data.reading import Reading
from robust_clip.data.tables.table import Table, text_series

if TYPE_CHECKING:
    from robust_clip.data.features.ngrams import Vocabulary

# `fit` keeps the terms sparse, where a network takes them as dense inputs.
_MOST_SPARSE_TERMS, _MOST_DENSE_TERMS = 60_000, 8_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableFeaturiser(Featuriser):
    """Numbers, categories and dates by their `columns`; text and pictures by the fields below.

    Attributes:
      decimal_mark: That of a column which does not show its own.
      ngrams: The words and the runs of characters that are counted in the free text.
    """

    decimal_mark: str
    ngrams: "dict[str, Vocabulary]" = dataclasses.field(default_factory=dict)
    text_encoder: Encoder | None = None
    picture_encoder: Encoder | None = None

    @staticmethod
    def fit(
        raw: Dataset, reading: Reading, begun: "TableFeaturiser | None", audit: bool
    ) -> Featurised:
        """Keeps the columns of a run that has `begun`. With `audit`, it looks for groups."""
        table, rows, unlabelled = raw.train.store_as(Table), raw.train.rows, raw.unlabelled
        # A row of totals or units has no label, and must not decide what a column is.
        labelled = table.take(rows) if unlabelled.size else table
        found, labels = roles.declared(labelled, reading), raw.train.labels
        leaking = roles.find_leaks(found, labelled, labels)
        if audit or not begun:
            roles.leave_out_leaks(found, labelled, labels, leaking)
            if raw.noisy_labels is not None:
                noisy = raw.noisy_labels[rows]
                of_noisy = roles.find_leaks(found, labelled, noisy)
                roles.leave_out_leaks(found, labelled, noisy, of_noisy)
        if audit and begun and begun.groups is None:
            _add_unrecorded_groups(found, labelled, labels)
        elif audit:
            roles.add_groups(found, labelled, labels)

        if begun:
            self = dataclasses.replace(begun, layout=raw.layout)
        else:
            self = _learn(raw, labelled, found, reading, audit)
        names = [column.name for column in self.columns]
        if missing := [name for name in names if name not in table.columns]:
            raise table.lacks(missing[0], "The stored run was begun with it.")
        x = columns.apply(labelled, self.columns, self.decimal_mark, new_rows=False)
        if unlabelled.size:
            rest = dataclasses.replace(table.take(unlabelled), notes=[])
            x_rest = columns.apply(rest, self.columns, self.decimal_mark, new_rows=False)
            x = np.concatenate([x, x_rest])[np.argsort(np.concatenate([rows, unlabelled]))]
        weights = None
        if found.weight:
            weights = np.ones(len(table))
            weights[rows] = roles.weights(labelled, found.weight)
        store = self._with_media(x, table)
        return dataclasses.replace(
            self.applied_to(raw, store, list(table.notes)),
            ids=None if self.id_column in found.ignored else media.ids_of(table, self.id_column),
            groups=tuple(roles.codes_of(table.columns[name]) for name in found.groups),
            weights=weights,
            perfect=tuple(f"Column {name!r}" for name in names if name in leaking),
        )

    @property
    def runs_encoder(self) -> bool:
        return bool(self.text_encoder or self.picture_encoder)

    def transform(self, examples: Examples, notes: list[Note], source: str) -> Rows:
        if isinstance(examples, Pictures) and (named := self.names("picture")):
            paths = text_series([str(file.absolute()) for file in examples.files])
            examples = Table(str(examples.root), {named[0]: paths})
        if not isinstance(examples, Table):
            raise InputError(
                f"{source} does not suit this model, which needs a table with the same columns."
            )
        table = columns.select(examples, self.columns)
        plain = columns.apply(table, self.columns, self.decimal_mark, new_rows=True)
        x = self._with_media(plain, table)
        notes += table.notes
        return self._checked(x, source)

    def to_json(self) -> dict[str, object]:
        stored = super().to_json() | {"decimal_mark": self.decimal_mark}
        if self.names("text"):
            stored["ngrams"] = self.ngrams
            stored["text_encoder"] = self.text_encoder and self.text_encoder.to_json()
        if self.picture_encoder:
            stored["picture_encoder"] = self.picture_encoder.to_json()
            stored.setdefault("range", None)
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any], shape: Sequence[int]) -> Self:
        of_text, of_pictures = stored.get("text_encoder"), stored.get("picture_encoder")
        return cls(
            **cls._shared_fields(stored, shape),
            decimal_mark=stored["decimal_mark"],
            ngrams=stored.get("ngrams", {}),
            text_encoder=Encoder.from_json(of_text) if of_text else None,
            picture_encoder=Encoder.from_json(of_pictures) if of_pictures else None,
        )

    def _with_media(self, x: np.ndarray, table: Table) -> Rows:
        if not self.has_media:
            return x
        parts = [x]
        if self.picture_encoder:
            if not any(files := media.paths_in(table, self.columns)):
                raise InputError(f"{table.source} names no picture.")
            parts.append(embedding.of_pictures(files, self.picture_encoder, self.deep))
        if self.text_encoder:
            by_column = media.texts_by_column(table, self.columns)
            parts.append(embedding.of_columns(by_column, self.text_encoder, table.notes))
        x = np.concatenate([part for part in parts if part.size] or [x], 1)
        if self.ngrams:
            from robust_clip.data.features import ngrams

            return MixedRows(x, ngrams.apply(media.joined_texts(table, self.columns), self.ngrams))
        if not x.size:
            raise InputError(f"{table.source} has too little text to learn from.")
        return x


def _add_unrecorded_groups(found: roles.Roles, table: Table, labels: np.ndarray) -> None:
    """A fit that recorded no groups drew its folds by these, and must keep those folds."""
    named = list(found.groups)
    roles.add_groups(found, table, labels, set_aside=False)
    unnamed = [name for name in table.columns if name not in named]
    found.groups = named + [
        name for name in unnamed if found.left_out.get(name) in ("groups", leaks.CLASS_ID)
    ]


def _learn(
    raw: Dataset, table: Table, found: roles.Roles, reading: Reading, audit: bool
) -> TableFeaturiser:
    """Text and pictures are read only if there is an --encoder, be it `none`; or --text."""
    asked = reading.encoder
    picture = media.picture_column(table, found) if asked else None
    pictures = [Column(picture, "picture")] if picture else []
    kept, mark, id_column = columns.learn(
        table, found.left_out, found.categorical, bool(asked), pictures, found.text
    )
    self = TableFeaturiser(
        layout=raw.layout, columns=kept, decimal_mark=mark, id_column=id_column, groups=found.groups
    )
    if texts := media.joined_texts(table, kept):
        from robust_clip.data.features import ngrams

        # One named model cannot serve both, so with pictures it is theirs.
        for_text = "auto" if picture and asked != "none" else asked or "none"
        encoder = embedding.choose(for_text, texts, table.notes, reading)
        if encoder and len(self.names("text")) > 1:
            encoder = dataclasses.replace(encoder, apart=True)
            table.notes.append("Each column of text gets a vector of its own.")
        self = dataclasses.replace(self, text_encoder=encoder)
        if audit or not encoder:  # `train` compares losses on the frozen features alone.
            terms = ngrams.learn(texts, _MOST_SPARSE_TERMS if audit else _MOST_DENSE_TERMS)
            self = dataclasses.replace(self, ngrams=terms)
    if asked and picture:
        files = [path for path in media.paths_in(table, pictures) if path]
        deep = pixels.survey(files, table.notes).deep
        encoder = embedding.choose(asked, None, table.notes, reading)
        self = dataclasses.replace(self, deep=deep, picture_encoder=encoder)
    return self
