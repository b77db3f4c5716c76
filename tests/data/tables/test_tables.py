import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from robust_clip._src.errors import InputError
from robust_clip.data import sources
from robust_clip.data.features.pipeline import featurise, load, read_features
from robust_clip.data.tables.numerals import Numerals

FRAME = pd.DataFrame(
    {
        "size": [1234.5, -0.25, 3.0, np.nan, 8.125, 2.5] * 5,
        "town": ["Köln", "Paris, TX", "Köln", "Oslo", "Köln", "Oslo"] * 5,
        "label": ["café", "tea", "tea", "café", "tea", "tea"] * 5,
    }
)
CLEAN = FRAME.to_csv(index=False)


def saved(method, **options):
    buffer = io.BytesIO()
    getattr(FRAME, method)(buffer, **options)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def run(content, label=None):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(str(tmp_path / "data"), label=label)

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        FRAME.to_csv(index=False, sep=";", decimal=","),
        FRAME.to_csv(index=False, decimal=","),
        FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
        FRAME.to_csv(index=False, sep=" ", na_rep="NA"),
        FRAME.to_csv(quoting=1),
        FRAME.to_csv(index_label=False),
        "sep=|\n" + FRAME.to_csv(index=False, sep="|"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n,,\n\n", 3),
        CLEAN.replace("1234.5", '"$1,234.50"'),
        CLEAN.replace("label", " Label ").replace("tea", " TEA", 1).replace("Köln", "köln ", 1),
        CLEAN.replace('",', '" , '),
        "Orders, 2024\nby town,,\n\n" + CLEAN,
        CLEAN.replace("\n8.125", "\nsize,town,label\n8.125", 1),
        CLEAN.replace("-0.25", "0.25-"),
        CLEAN.replace("-0.25", "(0.25)"),
        CLEAN.replace("label\n", "label\nkg,name,\n") + "6239,Total,\n",
        gzip.compress(CLEAN.encode()),
        saved("to_parquet"),
        saved("to_excel", startrow=2, startcol=1, engine="openpyxl"),
    ],
    ids=lambda _: "",
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, content):
    dataset = read(content)
    assert dataset.classes == ("café", "tea")
    assert_array_equal(dataset.train.labels, FRAME.label == "tea")
    towns = [FRAME.town == town for town in ("Köln", "Oslo", "Paris, TX")]
    assert_array_equal(
        dataset.train.features(slice(None)),
        np.stack([FRAME["size"], FRAME["size"].isna(), *towns], 1),
    )


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_grouped_numbers_round_trip(cents, marks):
    texts = [f"{c / 100:,.2f}".translate(str.maketrans(",.", marks)) for c in cents]
    for usual in ".,":
        assert_allclose(Numerals(pd.Series(texts)).read(usual), np.array(cents) / 100)


def test_an_ambiguous_number_is_settled_by_other_columns_or_named(read):
    settled = read("a;b;label\n1.234;0,5;x\n950;1,5;y\n")
    assert settled.train.store[:, 0].tolist() == [1234, 950]
    assert "is read as 1234, but could be 1.234" in str(read('a,label\n"1,234",x\n950,y\n').notes)


def test_blank_and_na_labels_gaps_and_a_constant_column_are_all_reported(read):
    dataset = read("a,b,label\n1,7,cat\n,7,dog\n3,7,\n4,7,NA\n5,7,cat\n")
    notes = " ".join(map(str, dataset.notes))
    assert (dataset.classes, dataset.train.rows.tolist()) == (("NA", "cat", "dog"), [0, 1, 3, 4])
    for said in (
        "no label for row 2 (line 4)",
        "'NA' is read as a class",
        "empty: 'b'",
        "mean: 'a' (1)",
    ):
        assert said in notes
    assert read("a,label\n1,0\n2,NA\n3,1.0\n4,1\n").classes == ("0", "1")


def test_an_exact_match_wins_for_columns_and_classes(read):
    content = "Label,label,x,X\n" + "p,a,1,5\nq,A,2,7\n" * 5
    assert (read(content).classes, read(content, "Label").classes) == (("A", "a"), ("p", "q"))
    assert read(content).train.example_shape == (4,)
    with pytest.raises(InputError, match="ambiguous"):
        read(content, "LABEL")


def test_each_column_is_named_with_how_it_was_taken_and_a_slip_is_reported(read):
    rows = [
        f"00{i},note number {i},2024-01-{i % 9 + 1:02},{i * i if i != 3 else '1O'},{i % 2}"
        for i in range(30)
    ]
    dataset = read("\n".join(["customer_id,comment,when,x,label", *rows]))
    notes = " ".join(map(str, dataset.notes))
    assert [column.name for column in dataset.featuriser.columns] == ["when", "x"]
    assert dataset.ids[0] == "customer_id" and dataset.ids[1][7] == "007"
    for said in ("ids: 'customer_id'", "free text: 'comment'", "Dates: 'when'", "'1O' in row 3"):
        assert said in notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no data"),
        ("a,label\n", "no data"),
        ("a,lable\n1,x\n2,y\n", "no column 'label'.*Did you mean lable"),
        ("a,label\n1,x\n2,x\n", "only the class 'x'"),
        (
            "a,label\n" + "".join(f"{i},{i / 7}\n" for i in range(50)),
            r"continuous.*row 1 \(line 3\)",
        ),
        ("a,label\n" + "".join(f"{i},c{i // 3}\n" for i in range(9000)), "limit is 2,000 classes"),
        ("a,b,label\n1,2,x\n3,y\n4,5,y\n", "line 3: it has 2 fields"),
        ("a,label\n1,x\n2,y,z\n3,y\n", "line 3: it has 3 fields"),
        ('a,label\n1,x\n2,"y\n3,x\n4,y\n', "line 3: its quotes"),
        ("a,label,label\n1,x,y\n2,y,x\n", "2 columns named 'label'"),
        ("id,label\n1,x\n2,y\n", "no column to learn from"),
        ("label," + "a," * 30_000 + "\n" + "1," * 30_001, "limit is 20,000"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x81", "not a text table"),
        (gzip.compress(CLEAN.encode())[:-20], "damaged gzip"),
        (saved("to_parquet")[:200], "not a readable Parquet"),
        (saved("to_excel", engine="openpyxl")[:900], "not a readable xlsx"),
    ],
    ids=lambda _: "",
)
def test_a_bad_table_gets_one_message_that_names_it(read, tmp_path, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(content)
    assert str(tmp_path / "data") in str(error.value)


def test_new_rows_may_have_reordered_extra_and_recased_columns_and_new_categories(read, tmp_path):
    featuriser, path = read(CLEAN).featuriser, tmp_path / "new.csv"
    path.write_text("TOWN;extra;size\nRome;x;1,5\noslo;y;\n")
    split, notes, _ = read_features(str(path), None, featuriser)
    assert_array_equal(split.store, [[1.5, 0, 0, 0, 0], [np.nan, 1, 0, 1, 0]])
    assert "'Rome'" in " ".join(map(str, notes))
    path.write_text("town,extra\nOslo,1\n")
    with pytest.raises(InputError, match="no column 'size'"):
        read_features(str(path), None, featuriser)


def test_a_reader_keeps_text_and_unlabelled_rows_for_the_features_to_use(tmp_path):
    rows = [f"a note about {i},{i * i},{'xy'[i % 2] if i != 3 else ''}" for i in range(30)]
    (tmp_path / "t.csv").write_text("\n".join(["note,size,label", *rows]))
    raw = sources.read(str(tmp_path / "t.csv"))
    assert raw.train.store.columns["note"][3] == "a note about 3" and list(raw.unlabelled) == [3]
    assert_array_equal(featurise(raw).train.store[:, 0], np.arange(30) ** 2)
