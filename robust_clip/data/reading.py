"""What a user may say of their data that the file itself cannot."""

import codecs
import dataclasses
from typing import Annotated

from robust_clip._src import fields
from robust_clip._src.fields import Count, Flag, Must, Text


def _codec(name: object) -> str:
    try:
        b"".decode(str(name).strip())
        return codecs.lookup(str(name).strip()).name
    except LookupError as error:
        raise ValueError(name) from error


def _columns(given: object) -> str | tuple[str, ...]:
    return fields.convert(tuple[str, ...] if isinstance(given, tuple | list) else str, given)


Codec = Annotated[
    str, Must("the name of a text encoding, such as utf-8, cp1251 or shift_jis", convert=_codec)
]
# Text is kept whole until the table is open, since one column's name may hold a colon.
ColumnNames = Annotated[
    str | tuple[str, ...], Must("names of columns", lambda names: names != "", _columns)
]
# The settings that name columns of a table.
COLUMN_FLAGS = ("id", "group", "ignore", "categorical", "weight", "text")


@dataclasses.dataclass(frozen=True)
class Reading:
    """The settings that say how to read a file."""

    encoding: Annotated[
        Codec | None, Flag("That of text files, if it is not Unicode: cp1251, shift_jis.")
    ] = None
    header: Annotated[
        bool | None, Flag("With --noheader, a table's columns are column1, column2 and so on.")
    ] = None
    no_label: Annotated[
        Text | None, Flag("The label that means no label, such as -1. A blank always does.")
    ] = None
    id: Annotated[ColumnNames, Flag("The column that names each row.")] = ()
    ignore: Annotated[
        ColumnNames, Flag("Columns to leave out, and never to show, separated by colons.")
    ] = ()
    group: Annotated[
        ColumnNames,
        Flag(
            "Columns whose equal values keep rows on one side of the test and validation splits. "
            "Copies, near-copies and columns such as customer_id do so unasked. With none, rows "
            "are split one by one."
        ),
    ] = ()
    weight: Annotated[ColumnNames, Flag("The column that says how much each row counts.")] = ()
    categorical: Annotated[
        ColumnNames, Flag("Columns to read as categories, such as postcodes.")
    ] = ()
    text: Annotated[
        ColumnNames,
        Flag("The columns of text, as A or A:B. A fine-tuned model reads two as a pair."),
    ] = ()
    encoder: Annotated[
        Text | None,
        Flag(
            "Makes features of text and pictures: auto, none (no download), or a Hugging Face "
            "model's name or folder. By default `fit` has auto, and `train` takes pixels and no "
            "text."
        ),
    ] = None
    prefix: Annotated[
        str | None,
        Must("text", convert=str),
        Flag("What a pretrained model gets before each text, spaces included; default its own."),
    ] = None
    max_length: Annotated[
        Count | None, Flag("The most tokens that it reads of a text; default its own.")
    ] = None
    image_size: Annotated[
        Count | None,
        Flag("The side in pixels at which pictures are streamed; default a pretrained model's."),
    ] = None

    def to_json(self) -> dict[str, object]:
        """Several columns are stored as a command line writes them."""
        return {
            name: (":".join(value) or None) if isinstance(value, tuple) else value
            for name, value in fields.values_of(self).items()
        }


DEFAULT_READING = Reading()
