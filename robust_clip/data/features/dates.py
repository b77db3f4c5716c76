"""Reads a column of dates, and makes features of them."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from robust_clip.data.names import MISSING, fold

WIDTH = 6
_DATE = re.compile(
    r"([a-z]{3,9},? )?(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}"
    r"|\d\d?[- ][a-z]{3,9}\.?[- ]\d{2,4}|[a-z]{3,9}\.? \d\d?, \d{4})([ t,].{,30})?"
)


def look_like(texts: Sequence[str]) -> bool:
    """Whether nearly all of these distinct texts are shaped as dates."""
    starts = (fold(text[:200]) for text in texts[:1000])
    folded = [text for text in starts if text not in MISSING]
    return sum(bool(_DATE.fullmatch(text)) for text in folded) > 0.9 * len(folded)


def read(column: pd.Series, day_first: bool | None) -> tuple[pd.Series, bool, int | None]:
    """The dates, whether the day came first, and a row that could be read the other way.

    `day_first` settles a column that does not say. With None, dots mean that the day is first.
    """
    codes, uniques = pd.factorize(column)
    texts = pd.Series(uniques.tolist(), dtype=object).str.strip()
    readings = [_parse(texts, first) for first in (False, True)]
    month, day = (int(dates.notna().sum()) for dates in readings)
    if day_first is None:
        day_first = bool(texts.str.match(r"\d\d?\.\d").any())
    day_first = day_first if month == day else day > month
    differing = np.flatnonzero((readings[0] != readings[1]) & readings[0].notna() & (month == day))
    doubt = int(np.argmax(codes == differing[0])) if differing.size else None
    return readings[day_first].iloc[codes].reset_index(drop=True), day_first, doubt


def features(dates: pd.Series) -> np.ndarray:
    """Days since 1970, the season as a point on a circle, the weekday, the hour, and any gap."""
    days = (dates - pd.Timestamp(0).as_unit("s")).dt.total_seconds() / 86_400
    angle = 2 * np.pi * dates.dt.day_of_year / 365.25
    parts = days, np.sin(angle), np.cos(angle), dates.dt.day_of_week, dates.dt.hour, dates.isna()
    return np.stack([np.asarray(part, np.float64) for part in parts], 1)


def _parse(texts: pd.Series, day_first: bool) -> pd.Series:
    """Under the formats of the first few texts that no earlier format reads."""
    dates = pd.Series(pd.NaT, texts.index, "datetime64[s]")
    tried: set[str | None] = {None}
    form: str | None = "ISO8601"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a guess goes against `dayfirst`.
        while form and len(tried) < 6:
            tried.add(form)
            found = pd.to_datetime(texts[dates.isna()], format=form, errors="coerce", utc=True)
            dates = dates.fillna(found.dt.tz_localize(None).dt.floor("s").astype(dates.dtype))
            guesses = (_format(text, day_first) for text in texts[dates.isna()][:200])
            form = next((guess for guess in guesses if guess not in tried), None)
    return dates


def _format(text: str, day_first: bool) -> str | None:
    # pandas guesses no two-digit year, so it is shown a longer one.
    longer, short = re.subn(r"^(\d\d?[-/.]\w{1,3}[-/.])(\d\d)\b", r"\g<1>20\2", text)
    form = guess_datetime_format(longer, dayfirst=day_first and not re.match(r"\d{4}", text))
    if form is None or (re.match(r"%[dm].%[dm]", form) and form.startswith("%d") != day_first):
        return None
    return form.replace("%Y", "%y") if short else form
