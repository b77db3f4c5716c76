"""Tags, words and pairs, as people save them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from robust_clip._src.errors import InputError
from robust_clip._src.notes import cautions
from robust_clip.data import sources, split_files
from robust_clip.data.features import pairs, words
from robust_clip.data.reading import Reading

TAGS = [["cat", "big dog"], [], ["big dog"], ["ant", "cat"]]
MULTI_HOT = [[0, 1, 1], [0, 0, 0], [0, 1, 0], [1, 0, 1]]
SENTENCES = [["Ada", "Byron", "wrote", "#"], ["In", "Rome"]]
LABELS = [["B-PER", "I-PER", "O", "O"], ["O", "B-LOC"]]


@pytest.fixture
def save(tmp_path):
    def write(content, name="data"):
        if not isinstance(content, str):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode())
        return str(tmp_path / name)

    return write


def read(source, target, label=None, clean_label=None, test=None):
    dataset = sources.read(source, None, label, clean_label, target=target)
    return split_files.SplitFiles(test).attach(dataset, source, None, label, clean_label)


def tagged(labels=TAGS, **more):
    return pd.DataFrame({"size": [1.5, 2, 3, 4], "label": labels, **more})


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, path: frame.to_json(path, orient="records", lines=True),
        lambda frame, path: frame.to_parquet(path),
        lambda frame, path: frame.to_csv(path, index=False),
        lambda frame, path: frame.assign(label=frame.label.map(np.array)).to_csv(path, index=False),
        lambda frame, path: frame.assign(label=frame.label.map(tuple)).to_csv(path, index=False),
        lambda frame, path: frame.assign(label=frame.label.map(set)).to_csv(path, index=False),
        lambda frame, path: frame.assign(label=frame.label.map(";".join)).to_csv(path, index=False),
        lambda frame, path: frame.assign(label=frame.label.map(", ".join)).to_csv(path, sep="\t"),
    ],
)
def test_lists_of_tags_read_alike_in_every_form(write, tmp_path):
    write(tagged(), tmp_path / "tags")
    dataset = read(str(tmp_path / "tags"), "tags")
    assert dataset.classes == ("ant", "big dog", "cat")
    assert_array_equal(dataset.train.labels, MULTI_HOT)


def test_tags_may_be_multi_hot_rows_or_a_column_each():
    x, frame = np.ones((4, 2)), pd.DataFrame(MULTI_HOT, columns=list("abc"))
    for dataset, names in (
        (read(tagged(MULTI_HOT), "tags"), "012"),
        (read((x, np.array(MULTI_HOT, bool)), "tags"), "012"),
        (read((x, 2 * np.array(MULTI_HOT) - 1), "tags"), "012"),
        (read((x, frame), "tags"), "abc"),
        (read(frame.assign(size=[1, 2, 3, 4]), "tags", "a:b:c"), "abc"),
    ):
        assert dataset.classes == tuple(names) and dataset.layout.multi_hot
        assert_array_equal(dataset.train.labels, MULTI_HOT)


def test_numbers_are_names_unless_they_are_rows_of_0s_and_1s():
    dataset = read(tagged([[0], [0, 1], [1], [10, 1]]), "tags")
    assert dataset.classes == ("0", "1", "10")
    assert_array_equal(dataset.train.labels, [[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 1, 1]])


def test_an_empty_list_has_no_tags_and_a_null_has_no_label():
    dataset = read(tagged([["a"], [], None, ["b"]]), "tags")
    assert dataset.train.rows.tolist() == [0, 1, 3]
    assert_array_equal(dataset.train.labels, [[1, 0], [0, 0], [0, 1]])
    partly = read(tagged([[1, None], [0, 1], [-1, 0], [1, 1]]), "tags")
    assert_array_equal(partly.train.labels, [[1, -1], [0, 1], [-1, 0], [1, 1]])


def test_spaces_separate_tags_only_if_the_parts_are_tags_too():
    assert read(tagged(["a b", "a", "b c", "c"]), "tags").classes == ("a", "b", "c")
    assert read(tagged(["new york", "rome", "rome", ""]), "tags").classes == ("new york", "rome")


def test_copies_of_the_tags_are_no_features_and_other_yes_or_no_columns_are():
    frame = tagged(truth=TAGS, clean_label=MULTI_HOT[::-1], ant=[0, 0, 0, 1], vintage=[1, 1, 0, 0])
    dataset = read(pd.concat([frame] * 5), "tags")
    assert list(dataset.examples.columns) == ["size", "vintage"]
    assert ["holds tags too" in note for note in cautions(dataset.notes)] == [True] * 3


def test_a_test_split_has_its_tags_as_the_training_data_does():
    few = tagged(["a b", "a", "a", "a"])
    assert read(tagged(["a;a b", "b", "a", ""]), "tags", test=few).test.labels[0].tolist() == [
        0,
        1,
        0,
    ]
    few = tagged(["a b", "c", "c", "c"])
    assert read(tagged(["a b", "a", "c", ""]), "tags", test=few).test.labels[0].tolist() == [
        1,
        1,
        0,
    ]
    x, y = np.ones((4, 2)), pd.DataFrame(MULTI_HOT, columns=list("abc"))
    for dataset in (
        read((x, y, x, y[list("cab")]), "tags"),
        read((x, y), "tags", test=(x, y[list("cab")])),
        read((x, y), "tags", test=(x, y.to_numpy())),
    ):
        assert_array_equal(dataset.test.labels, MULTI_HOT)


def test_a_tag_that_only_the_test_data_has_is_added_and_named():
    dataset = read(tagged(), "tags", test=tagged([["cat"], ["Ant"], ["bee", "cat"], []]))
    assert dataset.classes == ("ant", "big dog", "cat", "bee")
    assert_array_equal(dataset.train.labels, np.pad(MULTI_HOT, [(0, 0), (0, 1)]))
    assert_array_equal(dataset.test.labels, [[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 1, 1], [0] * 4])
    assert "'bee'" in cautions(dataset.notes)[0]


@pytest.mark.parametrize(
    "labels, message",
    [
        ([[0, 1, 1], [0, 0], [0, 1, 0], [1, 0, 1]], "There are 2 in row 1"),
        ([[0.2, 0.7], [0, 1], [1, 0], [0.5, 0.5]], "holds 0.2"),
        (["['a']", "['a', 'b'", "[]", "['b']"], "does not end, in row 1"),
        (["a,b", "a;b", "a", "b"], "unclear which"),
        ([[["a"], ["b"]], ["a"], ["b"], []], "lists of names"),
    ],
)
def test_tags_that_cannot_be_read_get_one_message(labels, message):
    with pytest.raises(InputError, match=message):
        read(tagged(labels), "tags")


def named(dataset):
    return [[dataset.classes[k] for k in row if k >= 0] for row in dataset.train.labels]


@pytest.mark.parametrize(
    "content, label",
    [
        ([{"tokens": w, "label": y} for w, y in zip(SENTENCES, LABELS, strict=True)], None),
        ([{"words": w, "ner_tags": y} for w, y in zip(SENTENCES, LABELS, strict=True)], None),
        ("tokens,label\nAda Byron wrote #,B-PER I-PER O O\nIn Rome,O B-LOC\n", None),
        ("tokens,label\nAda Byron wrote #,B-PER I-PER O O\n\nIn Rome,O B-LOC\n", None),
        ("word tag\nAda B-PER\nByron I-PER\nwrote O\n# O\n\n# newdoc\nIn O\nRome B-LOC", None),
        ("Ada\tB-PER\r\nByron\tI-PER\r\nwrote\tO\r\n#\tO\r\n\t\r\n\r\nIn\tO\r\nRome\tB-LOC", None),
        (
            "\ufeff-DOCSTART- -X- O\n\nAda N B-PER\nByron N I-PER\nwrote V O\n# S O\n\n"
            "# id = 2\nIn P O\nRome N B-LOC\n\n",
            None,
        ),
        (
            "# from a book\n1\tAda\tB-PER\tO\n2\tByron\tI-PER\tO\n3\twrote\tO\tO\n4\t#\tO\tO\n\n"
            "1\tIn\tO\tO\n2\tRome\tB-LOC\tO\n",
            "column3",
        ),
    ],
)
def test_sentences_read_alike_in_every_form(save, content, label):
    dataset = read(save(content), "tokens", label)
    assert words.sentences_of(dataset.examples) == SENTENCES and named(dataset) == LABELS


def test_a_parquet_file_of_hugging_face_has_its_classes_names(tmp_path):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    table = pa.table({"tokens": SENTENCES, "ner_tags": [[1, 2, 0, 0], [0, 3]]})
    feature = {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "Sequence"}
    stored = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    pq.write_table(table.replace_schema_metadata(stored), tmp_path / "data.parquet")
    assert named(read(str(tmp_path / "data.parquet"), "tokens")) == LABELS


def test_an_entity_with_no_beginning_is_kept_as_it_is_and_named():
    labels = [["B-PER", "I-PER", "O", "O"], ["O", "I-LOC"]]
    dataset = read((pd.Series(SENTENCES), pd.Series(labels)), "tokens")
    assert named(dataset) == labels and "no B- label: 1, first in row 1" in str(dataset.notes)


@pytest.mark.parametrize(
    "content, message",
    [
        (
            [{"tokens": ["a"], "label": ["O"]}, {"tokens": ["a", "b"], "label": ["B-X"]}],
            r"row 1 \(line 2\). The first has 2 words and 1 labels",
        ),
        ("sentence_id,words,labels\n0,a,O\n0,b,B-X\n1,c,O\n", "one word in each row"),
        ("a O\nb B-X\n\nc\nd O\n", "line 4: 'c' has 1 field, and the other lines have 2"),
        ("a O\nb B-X\n\nc 0\nd PER\n", "also has '0', 'PER'"),
        ("1\ta\tO\tO\n2\tb\tB-X\tO\n\n1\tc\tO\tO\n", "Name the column of the words' labels"),
    ],
)
def test_sentences_that_cannot_be_read_get_one_message(save, content, message):
    with pytest.raises(InputError, match=message):
        read(save(content), "tokens")


def texts(dataset):
    items, index = pairs.items_of(dataset.examples)
    rows = zip(*(cells.tolist() for cells in items.columns.values()), strict=True)
    return np.array(list(rows))[index[dataset.train.rows]].tolist()


def test_trls_forms_of_a_pair_read_alike(save):
    asked = [{"role": "user", "content": "Sky?"}]
    blue, red = ([{"role": "assistant", "content": text}] for text in ("Blue.", "Red."))
    for row in (
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."},
        {"prompt": asked, "chosen": blue, "rejected": red},
        {"chosen": asked + blue, "rejected": asked + red},
        {"prompt": "Sky?", "chosen": asked + blue, "rejected": asked + red},
    ):
        for source in (save([row]), pa.Table.from_pylist([row])):
            assert texts(read(source, "preference")) == [[["Sky?", "Blue."], ["Sky?", "Red."]]]


def test_a_prompt_is_kept_before_the_turns_that_both_sides_share():
    one, two, three = ([{"role": "user", "content": text}] for text in "123")
    rows = [{"prompt": one, "chosen": two + three, "rejected": two + one}]
    assert texts(read(rows, "preference"))[0][0] == ["user: 1\nuser: 2", "3"]


def test_tied_pairs_are_left_out_and_named(save):
    rows = [
        {"chosen": "a", "rejected": "b", "score_chosen": 2, "score_rejected": 1, "label": "chosen"},
        {
            "chosen": "a",
            "rejected": "a ",
            "score_chosen": 2,
            "score_rejected": 1,
            "label": "chosen",
        },
        {"chosen": "a", "rejected": "c", "score_chosen": 2, "score_rejected": 2, "label": "chosen"},
        {"chosen": "a", "rejected": "d", "label": "tie"},
        {"chosen": "a", "rejected": "e", "label": "rejected"},
        {"chosen": "a", "rejected": "f"},
    ]
    dataset = read(save(rows), "preference")
    assert (dataset.train.rows.tolist(), dataset.train.labels.tolist()) == ([0, 4, 5], [0, 1, 0])
    assert "tied, and left out: 3, rows 1, 2, 3" in str(dataset.notes)
    with pytest.raises(InputError, match="nothing to learn"):
        read(save(rows[1:4]), "preference")


def test_arrays_of_pairs_need_two_items_in_a_row_and_no_labels():
    x = np.arange(24.0).reshape(4, 2, 3)
    assert_array_equal(read(x, "preference").train.features(slice(None)), x)
    assert read((x, [0, 1, 1, 0]), "preference").train.labels.tolist() == [0, 1, 1, 0]
    with pytest.raises(InputError, match=r"must be \[rows, 2, ...\]"):
        read(x.reshape(4, 3, 2), "preference")
    with pytest.raises(InputError, match="second item always wins"):
        read((x, np.ones(4)), "preference")


@pytest.mark.parametrize("ticked", ["abc", "b"])
def test_a_tag_that_is_ticked_or_left_blank_is_present_or_absent(tmp_path, ticked):
    frame = pd.DataFrame(MULTI_HOT, columns=list("abc")).assign(size=[1, 2, 3, 4])
    for name in ticked:
        frame[name] = frame[name].where(frame[name] == 1)
    frame.to_csv(tmp_path / "data.csv", index=False)
    assert_array_equal(read(str(tmp_path / "data.csv"), "tags", "a:b:c").train.labels, MULTI_HOT)


def test_a_yes_or_no_column_that_copies_a_tag_is_left_out():
    dataset = read(pd.concat([tagged(no_cat=["no", "yes", "yes", "no"])] * 5), "tags")
    assert list(dataset.examples.columns) == ["size"]


@pytest.mark.parametrize("flag", ["ignore", "group", "id", "categorical"])
def test_a_flag_can_name_a_column_that_holds_tags(flag):
    frame, reading = tagged(Topic=["cat", "ant", "cat", "ant"]), Reading(**{flag: "topic"})
    dataset = sources.read(frame, None, None, None, reading, target="tags")
    assert list(dataset.examples.columns) == ["size", "Topic"]


def test_a_first_word_that_could_be_a_heading_is_kept_if_it_marks_an_entity(save):
    dataset = read(save("Word B-MISC\nis O\n\nBob B-PER\n"), "tokens")
    assert named(dataset) == [["B-MISC", "O"], ["B-PER"]]


@pytest.mark.parametrize(
    "message",
    [
        lambda role, text: {"role": role, "content": text},
        lambda role, text: {"from": role, "value": text},
        lambda role, text: {"role": role, "content": [{"type": "text", "text": text}]},
    ],
)
@pytest.mark.parametrize("form", [list, np.array, json.dumps])
def test_conversations_in_a_csv_have_their_prompt(tmp_path, message, form):
    row = {
        side: form([message("user", "It's {a}\n {b}?"), message("assistant", text)])
        for side, text in (("chosen", "Blue."), ("rejected", "Red."))
    }
    pd.DataFrame([row] * 2).to_csv(tmp_path / "pairs.csv", index=False)
    expected = [["It's {a}\n {b}?", "Blue."], ["It's {a}\n {b}?", "Red."]]
    assert texts(read(str(tmp_path / "pairs.csv"), "preference")) == [expected] * 2


def test_a_pair_that_lacks_a_text_is_left_out_and_named(save):
    rows = [{"chosen": None, "rejected": "b"}, {"chosen": "a", "rejected": "b"}, {"chosen": "a"}]
    dataset = read(save(rows), "preference")
    assert dataset.train.rows.tolist() == [1] and "2, rows 0, 2" in cautions(dataset.notes)[0]
    with pytest.raises(InputError, match="has both a chosen and a rejected text"):
        read(save(rows[::2]), "preference")


def test_a_mistyped_verdict_on_a_pair_is_refused(save):
    rows = [{"chosen": "a", "rejected": "b", "label": said} for said in ("rejected", "choosen")]
    with pytest.raises(InputError, match=r"has 'choosen' in row 1 \(line 2\)"):
        read(save(rows), "preference")
