"""What the review page shows of each row: its cells, and its picture."""

import math
import pathlib
from collections.abc import Sequence

import numpy as np

from robust_clip.data.datasets.images import Pictures
from robust_clip.data.datasets.pixels import upright
from robust_clip.data.features import pictures, tables
from robust_clip.data.tables.table import Table, cell_text
from robust_clip.fit.inputs import Inputs
from robust_clip.reports import pages

# The page is one file, which a browser must open at once. These keep it to some tens of megabytes.
_MOST_CELLS, _MOST_CHARACTERS, _MOST_PIXELS = 2_000_000, 20_000_000, 100_000_000
_SMALLEST_SIDE, _LARGEST_SIDE = 160, 1000


def cells(inputs: Inputs, rows: Sequence[int]) -> tuple[list[str], list[list[str]], int]:
    """The headings, with free text first; each row's values; and how many columns did not fit."""
    examples, encoding = inputs.index.examples, inputs.dataset.encoding
    if not rows or isinstance(examples, Pictures) or len(examples.shape) != 2:
        return [], [[] for _ in rows], 0
    most = _MOST_CELLS // len(rows)
    if not isinstance(examples, Table):
        x = examples[np.array(rows)][:, :most]
        headings = [f"feature {place}" for place in range(x.shape[1])]
        values = [[f"{value:.4g}" for value in row] for row in x.tolist()]
        return headings, values, examples.shape[1] - len(headings)
    kinds = {column["name"]: column["type"] for column in encoding["columns"]}
    unseen = (inputs.index.id_column, *inputs.index.hidden)
    names = [name for name in examples.columns if name not in unseen]
    names.sort(key=lambda name: kinds.get(name) != "text")
    columns = [examples.columns[name].iloc[list(rows)].tolist() for name in names[:most]]
    values = [[cell_text(column[place]) for column in columns] for place in range(len(rows))]
    return names[:most], _within_budget(values), len(names[most:])


def pictures_of(inputs: Inputs, rows: Sequence[int]) -> list[str | None]:
    """Each row's picture as a data URL. The fewer the rows, the larger their pictures."""
    examples, encoding = inputs.index.examples, inputs.dataset.encoding
    side = int(np.clip(math.sqrt(_MOST_PIXELS / max(1, len(rows))), _SMALLEST_SIDE, _LARGEST_SIDE))

    def of_file(file: pathlib.Path) -> str:
        return pictures.with_image(
            file,
            lambda image: pages.inline_picture(upright(image, side, encoding.get("range")), side),
        )

    if isinstance(examples, Pictures):
        return [of_file(examples.files[row]) for row in rows]
    if isinstance(examples, Table):
        files = tables.pictures_of(examples, encoding)
        return [of_file(file) if files and (file := files[row]) else None for row in rows]
    if len(examples.shape) == 4 and rows:
        return [pages.inline_pixels(pixels, side) for pixels in examples[np.array(rows)]]
    return [None] * len(rows)


def _within_budget(values: list[list[str]]) -> list[list[str]]:
    """If the texts are too much for a page, the longest are cut, and say so."""
    lengths = np.array([len(text) for row in values for text in row], int)
    limit = int(lengths.max(initial=0))
    while np.minimum(lengths, limit).sum() > _MOST_CHARACTERS and limit > 1000:
        limit = max(1000, limit // 2)

    def cut(text: str) -> str:
        rest = len(text) - limit
        return text if rest <= 0 else f"{text[:limit]}… [the file has {rest:,} more characters]"

    return [list(map(cut, row)) for row in values]
