"""`clean` changes the right labels and nothing else. Each file is checked by another reader."""

import datetime
import gzip
import json
import pathlib
import re
import stat
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robust_clip._src.errors import InputError


@pytest.fixture
def table(tickets):
    return tickets[0]


@pytest.fixture
def corrected(table):
    """The labels once the flags are followed."""
    rows = pd.read_csv("run/suspects.csv").sort_values("row")
    labels = np.where(rows.flagged, rows.suggested_label, rows.given_label).tolist()
    assert (table.label != labels).sum() > 15
    return labels


@pytest.fixture
def clean(tickets, command):
    def run(dataset, output, *arguments, **flags):
        arguments = arguments or ["--flagged"]
        return command("clean", *arguments, workdir="run", dataset=dataset, output=output, **flags)

    return run


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edit_member(path, name, edit):
    contents = members(path)
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in contents.items():
            archive.writestr(member, edit(data) if member == name else data)


def test_changes_follow_their_rows_in_a_table_that_was_sorted_again(tickets, corrected, clean):
    table, truth = tickets
    pathlib.Path("d.csv").write_text("row,label\n0,<drop>\n")  # The number is that of the fit.
    moved = table.sort_values(["label", "f0"])
    assert moved.label.tolist() == table.label.tolist()
    moved.to_csv("sorted.csv", index=False)
    clean("sorted.csv", "out.csv", decisions="d.csv")
    labels = pd.read_csv("out.csv", keep_default_na=False).label.set_axis(moved.index).sort_index()
    assert labels.tolist() == ["", *corrected[1:]]
    assert (labels != truth).sum() <= 3 < (table.label != truth).sum()


def test_a_deleted_row_is_reported_and_an_ambiguous_one_is_refused(table, corrected, clean):
    row = int(np.argmax(table.label != corrected))
    table.drop(row).to_csv("less.csv", index=False)
    assert "Flags on rows that are no longer in the data" in clean("less.csv", "out.csv")
    assert pd.read_csv("out.csv").label.tolist() == corrected[:row] + corrected[row + 1 :]
    pd.concat([table, table.loc[[row]]]).to_csv("more.csv", index=False)
    with pytest.raises(InputError, match=f"f0: {table.f0[row]};.*there were 1 and are now 2"):
        clean("more.csv", "refused.csv")
    table.assign(f0=0.25).to_csv("other.csv", index=False)
    with pytest.raises(InputError, match="none of the rows that were fitted"):
        clean("other.csv", "refused.csv")
    assert not list(pathlib.Path().glob("refused*"))


@pytest.mark.parametrize("layout", ["{}\r\n", "[\n  {}\n]\n"], ids=["lines", "array"])
def test_json_keeps_every_other_byte(table, corrected, clean, layout):
    # The label's key also stands in a text and in another object.
    rest = r', "amount" : 12345678901234567.89, "s": "\u00e9 é \"label\": 1", "o": {"label": 1E2}}'

    def text(labels):
        rows = table.assign(label=labels).to_dict("records")
        gap = ",\n  " if "[" in layout else "\r\n"
        return layout.format(gap.join(json.dumps(row)[:-1] + rest for row in rows)).encode()

    pathlib.Path("t.json").write_bytes(text(table.label))
    clean("t.json", "out.json")
    assert pathlib.Path("out.json").read_bytes() == text(corrected)


def test_json_gains_a_label_where_it_had_none_and_a_dropped_one_is_null(table, clean):
    rows = table.to_dict("records")
    lines = [json.dumps(row) for row in rows]
    unlabelled = lines[0].replace(', "label": "billing"', "")
    pathlib.Path("t.jsonl").write_text("\n".join([unlabelled, *lines[1:]]))
    pathlib.Path("d.csv").write_text("row,label\n0,billing\n1,<drop>\n")
    clean("t.jsonl", "out.jsonl", "--noflagged", decisions="d.csv")
    lines[1] = lines[1].replace('"billing"', "null")
    assert pathlib.Path("out.jsonl").read_text() == "\n".join(lines)


def test_sparks_timestamps_keep_far_years_and_nanoseconds(table, corrected, clean):
    far = pa.array([datetime.datetime(9999, 12, 31)] * 300, pa.timestamp("us"))
    fine = pa.array(np.arange(300) + 10**18, pa.timestamp("ns"))
    whole = pa.Table.from_pandas(table).append_column("far", far).append_column("fine", fine)
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(whole, "spark.parquet", compression="zstd", **options)
    clean("spark.parquet", "out.parquet")
    stored = pq.read_metadata("out.parquet").row_group(0).column(9)
    assert (stored.physical_type, stored.compression) == ("INT96", "ZSTD")
    by_us, by_ns = (
        pq.read_table("out.parquet", coerce_int96_timestamp_unit=u) for u in ("us", "ns")
    )
    assert by_us["far"].to_pylist() == far.to_pylist() and by_ns["fine"].combine_chunks() == fine
    assert by_us["label"].to_pylist() == corrected


def test_a_parquet_folder_keeps_the_zeros_of_its_names(table, corrected, clean):
    for folder, part in (
        ("year=2024/zip=00123", table[:100]),
        ("year=2025/zip=98101", table[100:]),
    ):
        pathlib.Path("parts", folder).mkdir(parents=True)
        part.to_parquet(f"parts/{folder}/0.parquet", index=False)
    clean("parts", "out.parquet")
    written = pq.read_table("out.parquet").to_pydict()
    assert written["zip"] == ["00123"] * 100 + ["98101"] * 200 and written["year"][0] == 2024
    assert written["label"] == corrected


def test_a_workbook_changes_only_the_cells_of_its_labels(table, corrected, clean):
    with pd.ExcelWriter("t.xlsx", engine="openpyxl") as writer:
        table.assign(share=0.12345).to_excel(writer, index=False)
        writer.book.create_sheet("Sums").append(["=1+2", 777])
    data, sums = "xl/worksheets/sheet1.xml", "xl/worksheets/sheet2.xml"
    edit_member("t.xlsx", data, lambda xml: xml.replace(b">0.12345<", b">0.30000000000000004<"))
    edit_member("t.xlsx", sums, lambda xml: re.sub(rb"<v ?/>|<v></v>", b"<v>3</v>", xml))
    edit_member("t.xlsx", sums, lambda xml: xml.replace(b"777", b"1234567890123456789"))
    assert "Formulas keep their old results" in clean("t.xlsx", "out.xlsx")
    before, after = members("t.xlsx"), members("out.xlsx")
    assert b"<v>3</v>" in after[sums] and b"1234567890123456789" in after[sums]
    old, new = (re.sub(rb'<c r="I\d+".*?</c>', b"", m.pop(data)) for m in (before, after))
    assert before == after and old == new and b"0.30000000000000004" in new
    assert pd.read_excel("out.xlsx").label.tolist() == corrected


def test_merged_and_missing_labels_in_a_workbook_get_cells_of_their_own(table, clean):
    table[["label", *table.columns[:8]]].to_excel("t.xlsx", index=False)
    workbook = openpyxl.load_workbook("t.xlsx")
    workbook.active.merge_cells("A2:A4")
    workbook.active.merge_cells("A5:A6")
    workbook.active["A7"] = None
    workbook.save("t.xlsx")
    pathlib.Path("d.csv").write_text("row,label\n0,delivery\n5,delivery\n6,<drop>\n")
    clean("t.xlsx", "out.xlsx", "--noflagged", decisions="d.csv")
    sheet = openpyxl.load_workbook("out.xlsx").active
    labels = [cell.value for cell in sheet["A"][1:8]]
    assert labels == ["delivery", "billing", "billing", "billing", None, "delivery", None]
    assert list(map(str, sheet.merged_cells.ranges)) == ["A5:A6"]


def test_a_file_that_cannot_be_written_back_gets_a_table_of_corrections(table, corrected, clean):
    table.to_excel("t.xlsx", index=False)
    formula = rb'<c r="\1" t="str"><f>"\2"</f><v>\2</v></c>'
    cells = iter(table.label)

    def computed(xml):
        return re.sub(
            rb'<c r="(I(?!1")\d+)".*?</c>',
            lambda cell: cell.expand(formula.replace(rb"\2", next(cells).encode())),
            xml,
        )

    edit_member("t.xlsx", "xl/worksheets/sheet1.xml", computed)
    assert "are computed by formulas" in clean("t.xlsx", "out.xlsx")
    fixes = pd.read_csv("out.corrections.csv").set_index("row").label
    assert fixes.to_dict() == pd.Series(corrected)[table.label != corrected].to_dict()
    assert not pathlib.Path("out.xlsx").exists()


def test_a_zip_keeps_its_members_and_a_private_file_stays_private(table, corrected, clean):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("README.txt", "Hello")
        archive.write("data.csv", "export/tickets.csv")
    pathlib.Path("data.zip").chmod(0o600)
    expected = table.assign(label=corrected).to_csv(index=False).encode()
    clean("data.zip", "out.zip")
    assert members("out.zip") == {"README.txt": b"Hello", "export/tickets.csv": expected}
    assert stat.S_IMODE(pathlib.Path("out.zip").stat().st_mode) == 0o600
    clean("data.zip", "out.csv.gz")
    assert gzip.decompress(pathlib.Path("out.csv.gz").read_bytes()) == expected


def test_the_data_is_found_from_inside_the_workdir(corrected, command, monkeypatch):
    monkeypatch.chdir("run")
    command("clean", "--flagged", workdir=".", output="out.csv")
    assert pd.read_csv("out.csv").label.tolist() == corrected


def test_a_file_with_no_decisions_changes_nothing(clean):
    pathlib.Path("d.csv").write_text("\ufeffrow,label,given_label\r\n")
    clean("data.csv", "out.csv", "--noflagged", decisions="d.csv")
    assert pathlib.Path("out.csv").read_bytes() == pathlib.Path("data.csv").read_bytes()


def test_votes_get_a_table_of_corrections_to_their_majority(tickets, command):
    table, truth = tickets
    other = truth.map({"billing": "delivery", "delivery": "billing"})
    votes = {name: truth.mask(truth.index % 10 == place, other) for place, name in enumerate("abc")}
    table.drop(columns="label").assign(**votes).to_csv("votes.csv", index=False)
    command("fit", dataset="votes.csv", label="a:b:c", workdir="voted")
    pathlib.Path("d.csv").write_text(f"row,label\n0,{truth[0]}\n1,{other[1]}\n")
    command("clean", "--noflagged", workdir="voted", decisions="d.csv", output="fixes.csv")
    fixes = pd.read_csv("fixes.csv")[["row", "given_label", "label"]]
    assert fixes.to_numpy().tolist() == [[1, truth[1], other[1]]]


def test_only_decided_rows_change_unless_the_flags_are_asked_for(table, corrected, command):
    flagged = np.flatnonzero(table.label != corrected)
    assert json.loads(pathlib.Path("run/result.json").read_text())["verdict"] == "ok"
    pathlib.Path("d.csv").write_text(f"row,label\n{flagged[0]},{corrected[flagged[0]]}\n")
    said = command("clean", workdir="run", decisions="d.csv", output="out.csv")
    assert np.flatnonzero(pd.read_csv("out.csv").label != table.label).tolist() == [flagged[0]]
    assert f"which stay: {len(flagged) - 1}." in said and "--flagged" in said
