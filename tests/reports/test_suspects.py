import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import robust_clip as rc
from robust_clip.reports import suspects

ALWAYS = ["row", "given_label", "suggested_label", "score", "flagged"]


def table(**more):
    return suspects.Suspects(
        row=np.arange(2),
        given_label=["=a", "b"],
        suggested_label=["=a", "=a"],
        score=np.array([0.1, 0.9], np.float32),
        flagged=np.array([False, True]),
        note=["", "no vote"],
        **more,
    )


def test_the_text_of_a_file():
    assert table().as_csv(np.array([1, 0])).splitlines() == [
        "row,given_label,suggested_label,score,flagged,note",
        "1,b,'=a,0.9,true,no vote",
        "0,'=a,'=a,0.1,false,",
    ]


@pytest.mark.parametrize(
    ("heading", "written"),
    [
        ("id", "id"),
        ("item", "item"),
        ("belief", "your_belief"),
        ("fingerprint", "your_fingerprint"),
    ],
)
def test_an_id_takes_no_other_columns_name_and_is_read_back(heading, written, tmp_path):
    text = table(id=["x", "y"], fingerprint=["f", "g"]).as_csv(np.array([1, 0]), heading)
    assert list(pd.read_csv(io.StringIO(text))) == [*ALWAYS, written, "note", "fingerprint"]
    (tmp_path / "suspects.csv").write_bytes(text.encode())
    assert suspects.read(tmp_path, ["=a", "b"]) == [
        (0, "=a", "=a", False, "x", "f"),
        (1, "b", "=a", True, "y", "g"),
    ]


@pytest.mark.parametrize("writer", ["judge", "adaptive"])
def test_a_run_has_the_columns_of_a_fit_and_flags_its_wrong_labels(writer):
    y = np.arange(400) % 2
    x = 4.0 * y[:, None] + np.random.RandomState(0).randn(400, 2)
    flags = {"judge": x} if writer == "judge" else {"method": "adaptive"}
    quick = {"model": "linear", "learning_rate": 0.05, "epochs": 20, "quiet": True}
    found = rc.train((x, y, x, y), noise_rate=0.3, **quick, **flags).suspects
    belief = ["belief"] if writer == "judge" else []
    assert list(found) == [*ALWAYS, "note", *belief, "clean_label"]
    assert found.score.is_monotonic_decreasing and found.score.between(0, 1).all()
    assert_array_equal(found.flagged, found.score > 0.5)
    assert np.mean(found.flagged == (found.given_label != found.clean_label)) > 0.95
