"""Files as people really save them: each is read whole, or the doubt is named."""

import csv
import datetime
import gzip
import io
import json
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from robust_clip._src.errors import InputError
from robust_clip.data import sources
from robust_clip.data.features import dates
from robust_clip.data.features.pipeline import load, read_features, restore
from robust_clip.data.reading import Reading
from robust_clip.data.tables import delimited, table_files
from robust_clip.data.tables.numerals import Numerals
from robust_clip.data.tables.table import as_texts, text_series

N = 60
A = np.round(np.random.RandomState(0).randn(N), 2)
PETS = np.array(["cat", "dog"])[np.arange(N) // 30]
FRAME = pd.DataFrame({"a": A, "label": PETS})
# In a file sorted by label, a column that rises from row to row is left out as a leak.
UNSORTED = FRAME.assign(label=np.resize(["cat", "dog"], N))


@pytest.fixture
def read(tmp_path):
    def run(content, label=None, **reading):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(str(tmp_path / "data"), label=label, reading=Reading(**reading))

    return run


def warnings_of(dataset):
    return " ".join(note for note in map(str, dataset.notes) if note.startswith("Warning"))


def packed(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        ("\t", {10: '"big', 40: 'disk 5"'}),
        (",", dict.fromkeys((1, 2, 5, 6, 59), '"')),
        (",", {7: '"a'}),
    ],
)
def test_stray_quotes_lose_no_row(tmp_path, delimiter, cells):
    notes = [cells.get(row, "xy"[row % 2]) for row in range(N)]
    lines = [("a", "label", "d"), *zip(map(str, A), PETS, notes, strict=True)]
    (tmp_path / "t").write_text("".join(delimiter.join(line) + "\n" for line in lines))
    raw = sources.read(str(tmp_path / "t"))
    assert raw.train.store.columns["d"].tolist() == notes
    assert f"Line {min(cells) + 2} " in warnings_of(raw)


def test_a_lone_column_of_text_is_not_split_at_its_spaces(tmp_path):
    texts = [("so good ", "bad , ")[row % 3 > 0] * (1 + row % 7) + "end" for row in range(N)]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "t", index=False)
    assert table_files.open_table(tmp_path / "t", []).columns["text"].tolist() == texts


def test_a_quoted_text_of_several_lines_stays_one_cell(tmp_path):
    texts = [f"row {i}" for i in range(N)]
    texts[3] = "first, second\nthird, fourth\nfifth"
    pd.DataFrame({"text": texts, "label": PETS}).to_csv(tmp_path / "t", index=False)
    assert sources.read(str(tmp_path / "t")).train.store.columns["text"].tolist() == texts


@pytest.mark.parametrize(
    ("codec", "names"), [("cp1251", ("кошка", "собака")), ("shift_jis", ("不良", "良品"))]
)
def test_text_that_is_not_unicode_is_warned_of_or_named(read, codec, names):
    content = (
        FRAME.replace(dict(zip(("cat", "dog"), names, strict=True)))
        .to_csv(index=False)
        .encode(codec)
    )
    named, guessed = read(content, encoding=codec), read(content)
    assert named.classes == names and not warnings_of(named)
    assert "--encoding" in warnings_of(guessed) and repr(guessed.classes[0]) in warnings_of(guessed)
    with pytest.raises(InputError, match="line 2: it is not utf-8"):
        read(content, encoding="utf-8")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_needs_no_flag_in_either_byte_order(read, codec, mark):
    text = FRAME.replace({"cat": "thé", "dog": "猫"}).to_csv(index=False)
    dataset = read((mark + text).encode(codec))
    assert dataset.classes == ("thé", "猫") and not warnings_of(dataset)
    assert_array_equal(dataset.train.store[:, 0], A)


def test_what_cannot_be_cp1252_or_is_cut_short_is_refused_with_its_line(read):
    text = FRAME.replace({"cat": "犬", "dog": "子猫、"}).to_csv(index=False)
    with pytest.raises(InputError, match=r"line 32: it is not cp1252 text.*--encoding"):
        read(text.encode("shift_jis"))
    assert set(read(text.encode("shift_jis"), encoding="shift_jis").classes) == {"犬", "子猫、"}
    with pytest.raises(InputError, match="line 61: it is not utf-16 text"):
        read(text.encode("utf-16")[:-1])


@pytest.mark.parametrize("rows", [3, 20_000])
def test_a_nul_byte_is_named_wherever_it_is(read, rows):
    with pytest.raises(InputError, match=f"line {2 * rows + 2}: it has a NUL byte"):
        read("a,label\n" + "1,cat\n2,dog\n" * rows + "3,cat\0\0")


def test_a_file_in_two_encodings_shows_the_garbled_word(read):
    text = FRAME.replace({"cat": "thé", "dog": "café"}).to_csv(index=False)
    assert "'thÃ©'" in warnings_of(read(text.encode() + "1,thé\n".encode("cp1252")))


def test_a_table_with_no_header_is_named_and_can_be_read_and_predicted_for(read, tmp_path):
    content = FRAME.assign(b=A**2)[["label", "a", "b"]].to_csv(index=False, header=False)
    for label in (None, "cat"):
        with pytest.raises(InputError, match=r"no header.*--noheader"):
            read(content, label)
    dataset = read(content, "column1", header=False)
    assert_array_equal(dataset.train.store[:, 0], A)
    for new in ("1.5,2.5\n3.5,4.5\n", "cat,1.5,2.5\ndog,3.5,4.5\n"):
        (tmp_path / "new").write_text(new)
        found = read_features(str(tmp_path / "new"), None, dataset.featuriser)[0]
        assert found.store.tolist() == [[1.5, 2.5], [3.5, 4.5]]
    assert len(read(pd.DataFrame(np.c_[A, A**2, A > 0]), "2").train) == N


def test_columns_may_be_named_by_uneven_numbers(read, tmp_path):
    featuriser = read("400,425,700,label\n1,2,3,a\n2,5,1,b\n").featuriser
    (tmp_path / "new").write_text("400,425,700\n7,8,9\n")
    assert read_features(str(tmp_path / "new"), None, featuriser)[0].store.tolist() == [[7, 8, 9]]


def test_merged_cells_hold_for_their_range_but_a_title_does_not(read):
    sheet = openpyxl.Workbook().active
    for row in (
        ["Pets"],
        ["site", "a", "label"],
        *([3 + r // 20, A[r], PETS[r]] for r in range(N)),
    ):
        sheet.append(row)
    for span in ("A1:C1", "C3:C32", "C33:C62", "A3:A22", "A23:A42", "A43:A62"):
        sheet.merge_cells(span)
    sheet.parent.save(buffer := io.BytesIO())
    dataset = read(buffer.getvalue())
    assert_array_equal(dataset.train.labels, PETS == "dog")
    assert_array_equal(dataset.train.store, np.c_[3 + np.arange(N) // 20, A])


@pytest.mark.parametrize(
    ("form", "scale"),
    [
        ("{}.5 kg", 1),
        ("₹{}.5", 1),
        ("R$ {},50", 1),
        ("CHF {}.50", 1),
        ("{}:30", 3600),
        ("0 days {}:30:00", 3600),
    ],
)
def test_units_currencies_and_times_are_numbers(read, form, scale):
    whole = np.arange(N) * 7 % 24
    dataset = read(FRAME.assign(q=[form.format(n) for n in whole]))
    assert_allclose(dataset.train.store[:, 1], (whole + 0.5) * scale)


def test_units_are_never_mixed_silently(read, tmp_path):
    mixed = read(FRAME.assign(q=[f"{n} {'kg' if n % 2 else 'lb'}" for n in range(N)]))
    assert "mixed units (lb, kg): 'q'" in " ".join(map(str, mixed.notes))
    featuriser = read(UNSORTED.assign(q=[f"{n * n} kg" for n in range(N)])).featuriser
    (tmp_path / "new").write_text("a,q\n1,4 lb\n")
    with pytest.raises(InputError, match="numbers in kg, not '4 lb'"):
        read_features(str(tmp_path / "new"), None, featuriser)


def test_typed_columns_keep_their_meaning(read):
    codes = np.array([75423, 42669, 10115])[np.arange(N) % 3]
    frame = FRAME.assign(
        stay=pd.to_timedelta(np.arange(N) % 7, "h"),
        vector=[None if row == 4 else [row % 5, 2.0 * row] for row in range(N)],
        zip=pd.Categorical(codes.astype(str)),
    )
    for dataset in (read(frame.to_parquet()), load(frame.assign(zip=pd.Categorical(codes)))):
        x = dataset.train.store
        assert_array_equal(x[:, 1], np.arange(N) % 7 * 3600)
        assert_array_equal(x[3:6, 2:6], [[3, 0, 6, 0], [np.nan, 1, np.nan, 1], [0, 0, 10, 0]])
        assert_array_equal(x[:3, 6:], np.eye(3)[::-1])
    stored = frame.assign(zip=pd.Categorical(codes))[["zip", "label"]].to_parquet()
    assert read(stored).train.example_shape == (3,)
    assert read(FRAME.assign(zip=codes), categorical="zip").train.example_shape == (4,)
    assert read(FRAME.assign(zip=[f"{c % 1000:05}" for c in codes])).train.example_shape == (4,)


def test_whether_a_mostly_blank_column_is_filled_counts(read):
    dataset = read(FRAME.assign(berth=[f"B{row}" * (row % 4 == 0) for row in range(N)]))
    assert_array_equal(dataset.train.store[:, 1], np.arange(N) % 4 == 0)


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%b %d, %Y", "%d-%b-%y"]
)
def test_dates_are_read_in_their_own_order(read, form):
    days = [datetime.datetime(2023, 1, 2) + datetime.timedelta(11 * row) for row in range(N)]
    dataset = read(UNSORTED.assign(when=[day.strftime(form) for day in days]))
    assert_array_equal(dataset.train.store[:, 1], 19_359 + 11 * np.arange(N))
    assert_array_equal(dataset.train.store[:, 4], [day.weekday() for day in days])
    assert not warnings_of(dataset)


def test_dates_that_could_be_either_way_round_are_named(read):
    dataset = read(FRAME.assign(when=[f"0{1 + row % 3}/02/2024" for row in range(N)]))
    assert "'01/02/2024' in row 0 (line 2) is read as 02 January 2024" in warnings_of(dataset)


def test_a_folder_of_parquet_files_and_an_archive_of_two_tables(read, tmp_path):
    FRAME.to_parquet(tmp_path / "parts", partition_cols=["label"])
    dataset = load(str(tmp_path / "parts"))
    assert_array_equal([dataset.train.store[:, 0], dataset.train.labels], [A, PETS == "dog"])
    with pytest.raises(InputError, match=r"one table, and holds a\.csv, b\.csv"):
        read(packed(**{"a.csv": "", "b.csv": ""}))


def pictures(root, values, suffix="png"):
    for name, array in values.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(root / f"{name}.{suffix}")
    return load(str(root))


@pytest.mark.parametrize("names", [("Training", "Testing"), ("all/seg_train", "all/val")])
def test_split_folders_go_by_many_names(tmp_path, names):
    files = [
        f"{split}/{pet}/{i}"
        for split, n in zip(names, (3, 1), strict=True)
        for pet in ("cat", "dog")
        for i in range(n)
    ]
    dataset = pictures(tmp_path, dict.fromkeys(files, np.zeros((4, 4), np.uint8)))
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (("cat", "dog"), 6, 2)


@pytest.mark.parametrize(
    ("dtype", "suffix", "top"), [(np.uint16, "png", 100), (np.float32, "tif", 2.5)]
)
def test_deep_images_share_one_scale_which_is_kept_for_new_ones(tmp_path, dtype, suffix, top):
    ramp = np.linspace(0, top, 16).reshape(4, 4).astype(dtype)
    dataset = pictures(tmp_path, {"cat/0": ramp, "dog/0": (ramp / 5).astype(dtype)}, suffix)
    assert dataset.train.store.max((1, 2, 3)).tolist() == [255, 51]
    new = read_features(
        str(tmp_path / "dog"),
        None,
        restore(json.loads(json.dumps(dataset.featuriser.to_json())), (4, 4, 1)),
    )
    assert new[0].store.max() == 51


WORDS = st.sampled_from(["red", "São Paulo", "a, b", 'say "hi"', "x;y", "two\nlines", "it's"])


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(-(10**7), 10**7), WORDS), min_size=3, max_size=12),
    st.sampled_from(["csv", "csv", "csv", "gz", "zip", "jsonl", "json", "parquet", "xlsx"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.permutations(["price", "the note", "label"]),
)
def test_a_random_table_in_a_random_form_reads_back_equal(
    tmp_path_factory, rows, form, delimiter, codec, ending, quoting, order
):
    cents, notes = zip(*rows, strict=True)
    labels = [("thé", "milk")[row % 2] for row in range(len(rows))]
    frame = pd.DataFrame({"price": np.array(cents) / 100, "the note": notes, "label": labels})[
        order
    ]
    options = {"sep": delimiter, "decimal": "," if delimiter == ";" else ".", "quoting": quoting}
    text = frame.to_csv(index=False, lineterminator=ending, **options).encode(codec)
    path = tmp_path_factory.mktemp("form") / "table"
    with path.open("wb") as file:
        {
            "csv": lambda: file.write(text),
            "gz": lambda: file.write(gzip.compress(text)),
            "zip": lambda: file.write(packed(**{"t.csv": text, "__MACOSX/._t.csv": ""})),
            "jsonl": lambda: frame.to_json(file, orient="records", lines=True),
            "json": lambda: frame.to_json(file, orient="records"),
            "parquet": lambda: frame.to_parquet(file),
            "xlsx": lambda: frame.to_excel(file, index=False, engine="openpyxl"),
        }[form]()
    raw = sources.read(str(path))
    assert [raw.classes[label] for label in raw.train.labels] == labels
    assert as_texts(raw.train.store.columns["the note"]).tolist() == list(notes)
    assert_allclose(raw.train.store.numerals("price").read("."), frame.price)


@settings(max_examples=150, deadline=5000)
@given(
    st.text('01a",;\t \n\r{[', max_size=60), st.sampled_from(["", "a,label\n" + "1,x\n2,y\n" * 5])
)
def test_any_text_is_read_or_refused_without_a_crash_or_a_lost_line(tmp_path_factory, noise, start):
    path = tmp_path_factory.getbasetemp() / "fuzz"
    path.write_text(start + noise, newline="")
    try:
        load(str(path))
        rows = list(delimited.split(delimited.Text("", start + noise, "", []), ["label"])[0])
    except InputError:
        return
    inner = sum(
        len(io.StringIO("x".join(cells) + "x", newline="").readlines()) for _, cells in rows
    )
    assert inner == len(io.StringIO(start + noise, newline="").readlines())


@settings(max_examples=150, deadline=5000)
@given(st.lists(st.text("0123459.,:/-+ e%$()'kgT²", max_size=30), min_size=1, max_size=4))
@example(["/1"])
@example(["9999-12-31", "0001-01-01"])
def test_any_cell_is_a_finite_number_a_date_or_neither(texts):
    assert not np.isinf(Numerals(text_series(texts)).read(".")).any()
    assert dates.features(dates.read(text_series(texts), None)[0]).shape == (
        len(texts),
        dates.WIDTH,
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It caps memory as Linux does.")
def test_small_files_that_hold_too_much_are_refused_under_a_memory_cap(python, tmp_path):
    with gzip.open(tmp_path / "t.csv.gz", "wb", 1) as file:
        file.write(b"".join(b"c%d," % i for i in range(999)) + b"label\n")
        for _ in range(210):
            file.write((b"0," * 999 + b"1\n") * 1000)
    vectors = pa.FixedSizeListArray.from_arrays(np.zeros(10**7, np.int8), 1000)
    part = pa.table({"v": vectors, "label": np.arange(10**4) % 2})
    with pq.ParquetWriter(tmp_path / "t.parquet", part.schema) as writer:
        for _ in range(21):
            writer.write_table(part)
    script = """
import resource, sys
from robust_clip.data import sources
from robust_clip.data.tables import table_files
used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**28,) * 2)
for path in sys.argv[1:]:
    try:
        sources.read(path)
    except ValueError as error:
        print(error)
"""
    output = python.run("-c", script, tmp_path / "t.csv.gz", tmp_path / "t.parquet")
    assert output.count("more than the limit of 200,000,000 cells") == 2
