"""What `fit` does so as not to be confidently wrong: groups, leaks, text, votes and review."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import sparse
from sklearn.metrics import average_precision_score

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.data import sources
from robust_clip.data.dataset import Split
from robust_clip.data.features import pipeline
from robust_clip.data.reading import Reading
from robust_clip.fit import folds
from robust_clip.fit.cross_validation import CrossValidation, Material

RANDOM = np.random.RandomState(0)
N = 400
TRUTH = RANDOM.randint(2, size=N)
WRONG = RANDOM.rand(N) < 0.15
GIVEN = TRUTH ^ WRONG
NAMES = np.array(["no", "yes"])
FRAME = pd.DataFrame(
    {"x": 5 * TRUTH + RANDOM.randn(N), "z": RANDOM.randn(N), "label": NAMES[GIVEN]}
)
TOPICS = [["goal", "match", "team", "coach"], ["stock", "bank", "profit", "trade"]]
TEXTS = [" ".join([*RANDOM.choice(TOPICS[t], 12), f"item{i}"]) for i, t in enumerate(TRUTH)]


def encode(frame, **reading):
    return pipeline.featurise(sources.read(frame), Reading(**reading), audit=True)


def used(dataset):
    return [column.name for column in dataset.featuriser.columns]


def result_of(workdir):
    return json.loads((workdir / "result.json").read_text())


def suspects_of(workdir):
    return pd.read_csv(workdir / "suspects.csv", keep_default_na=False).sort_values("row")


def followed(workdir):
    """The labels once the flags are followed, which must leave hardly any wrong."""
    rows = suspects_of(workdir)
    labels = np.where(rows.flagged | (rows.note != ""), rows.suggested_label, rows.given_label)
    assert np.mean(labels == NAMES[TRUTH]) > 0.98
    return labels


def test_only_a_recoding_or_the_row_order_is_left_out_as_a_leak():
    random = np.random.RandomState(1)
    ordered = FRAME.sort_values("label").assign(record=np.arange(N) * 2 + 7)
    for name, frame in (("code", FRAME.assign(code=7 - GIVEN)), ("record", ordered)):
        dataset = encode(frame)
        assert used(dataset) == ["x", "z"] and f"Warning: Column {name!r}" in " ".join(
            map(str, dataset.notes)
        )
    perfect = encode(
        FRAME.assign(
            score=GIVEN + random.rand(N), city=NAMES[GIVEN] + random.choice(list("abc"), N)
        )
    )
    assert perfect.perfect == ("Column 'score'", "Column 'city'") and len(used(perfect)) == 4
    assert used(encode(FRAME.assign(record=np.arange(N) * 2 + 7))) == ["x", "z", "record"]
    arrays = encode((np.c_[FRAME.x, 1 - GIVEN], GIVEN))
    assert not arrays.train.store[:, 1].any() and arrays.featuriser.to_json()["blanked"] == [1]


def test_groups_are_found_or_declared_and_a_category_is_never_one():
    frame = FRAME.assign(customer_id=np.arange(N) // 5, ward=np.arange(N) // 8, **{"a:b": 1.0})
    assert_array_equal(encode(frame).groups, [np.arange(N) // 5])
    assert not encode(frame, categorical="customer_id").groups
    dataset = encode(frame, group="ward", ignore="z:customer_id", id="a:b")
    assert used(dataset) == ["x"] and dataset.ids[0] == "a:b"
    material = Material(dataset.train, 2, dataset.groups)
    found = CrossValidation(material).folds.of_row.reshape(-1, 8)
    assert (found == found[:, :1]).all() and len(np.unique(found)) == 5
    with pytest.raises(InputError, match=r"no column 'wart'.*Did you mean ward"):
        encode(frame, group="wart")


@pytest.mark.parametrize("size", [100, 1500])
def test_near_copies_share_a_fold_and_other_rows_are_left_alone(size):
    random = np.random.RandomState(1)
    x = random.randn(size, 8).astype(np.float32)
    copies = (x[:, None] + 0.02 * random.randn(size, 4, 8)).reshape(-1, 8).astype(np.float32)
    found = folds.divide(Split.whole(copies, np.arange(4 * size) // 4 % 2), None, (), 0).of_row
    assert (np.ptp(found.reshape(size, 4), axis=1) == 0).mean() > 0.99
    assert folds.divide(Split.whole(x, np.arange(size) % 2), None, (), 0).near_copies < size / 10


@pytest.mark.parametrize(
    "texts",
    [
        TEXTS,
        [
            text.replace(" ", "").translate(
                {ord(c): 0x4E00 + ord(c) for c in "abcdefghijklmnopqrstuvwxyz"}
            )
            for text in TEXTS
        ],
    ],
    ids=["spaced", "unspaced"],
)
def test_text_is_used_and_a_conflict_is_named(command, tmp_path, texts):
    frame = pd.DataFrame({"text": [*texts, texts[0]], "label": NAMES[[*GIVEN, 1 - GIVEN[0]]]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    output = command("fit", dataset=tmp_path / "t.csv", workdir=tmp_path, encoder="none")
    assert average_precision_score(WRONG, suspects_of(tmp_path).score[:N]) > 0.95
    assert "different labels: 1 (row 0, row 400)" in output
    frame[["text"]].to_csv(tmp_path / "new.csv", index=False)
    assert np.mean(rc.load(tmp_path).predict(tmp_path / "new.csv")[:N] == NAMES[TRUTH]) > 0.97


def test_train_takes_text_only_when_asked():
    frame = pd.DataFrame({"text": TEXTS, "label": TRUTH})
    with pytest.raises(InputError, match="--encoder"):
        rc.train(frame)
    assert rc.train(frame, encoder="none", model="linear").result["test_accuracy"] > 0.95


def test_no_signal_gives_no_rate_and_no_flags(command, tmp_path):
    random = np.random.RandomState(1)
    pd.DataFrame({"text": TEXTS, "label": random.randint(2, size=N)}).to_csv(
        tmp_path / "t.csv", index=False
    )
    assert "Verdict: cannot judge" in command(
        "fit", dataset=tmp_path / "t.csv", workdir=tmp_path, encoder="none"
    )
    result = result_of(tmp_path)
    assert (result["estimated_noise_rate"], result["noise_rate_interval"], result["flagged"]) == (
        None,
        None,
        0,
    )


@pytest.mark.slow
def test_the_estimator_takes_sparse_polars_and_arrow_and_weights():
    import polars
    import pyarrow

    x = sparse.hstack([sparse.csr_matrix(np.eye(2)[TRUTH]), sparse.random(N, 500, 0.01, rng=0)])
    model = rc.RobustClassifier().fit(x, GIVEN)
    assert np.mean(model.flagged_ == WRONG) > 0.94
    assert model.verdict_ == "ok" and model.out_of_fold_probabilities_.shape == (N, 2)
    assert abs(model.noise_rate_ - WRONG.mean()) < 0.03
    assert np.isnan(model.noise_rate_interval_).all()
    assert np.mean(model.predict(x.toarray()) == TRUTH) > 0.99
    # Most of these labels are the wrong way round, but those count for little.
    turned = np.arange(N) % 4 > 0
    model = rc.RobustClassifier(encoder="none")
    model.fit(
        polars.DataFrame({"t": TEXTS}), TRUTH ^ turned, sample_weight=np.where(turned, 0.01, 1)
    )
    assert np.mean(model.predict(pyarrow.table({"t": TEXTS})) == TRUTH) > 0.95


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A finished fit, of a file as a German spreadsheet saves it."""
    from robust_clip.cli.main import dispatch

    folder = tmp_path_factory.mktemp("review")
    frame = pd.DataFrame({"label": NAMES[GIVEN], "text": [f'Größe; "{text}"' for text in TEXTS]})
    frame.to_csv(folder / "t.csv", index=False, sep=";", encoding="utf-16", lineterminator="\r\n")
    dispatch(["fit", f"--dataset={folder}/t.csv", f"--workdir={folder}/fit", "--encoder=none"])
    return folder


@pytest.fixture
def again(fitted, command, tmp_path):
    shutil.copytree(fitted / "fit", tmp_path / "fit")
    flags = {"dataset": fitted / "t.csv", "workdir": tmp_path / "fit", "encoder": "none"}
    return lambda **more: command("fit", **flags, **more)


def test_decisions_are_trusted_and_clean_changes_only_labels(fitted, again, command, tmp_path):
    kept, corrected, dropped = np.flatnonzero(WRONG)[:3]
    decisions = f"row,label\n{kept},{NAMES[GIVEN[kept]]}\n"
    decisions += f"{corrected},{NAMES[TRUTH[corrected]]}\n{dropped},<drop>\n"
    (tmp_path / "d.csv").write_text(decisions)
    again(decisions=tmp_path / "d.csv")
    rows = suspects_of(tmp_path / "fit").set_index("row").loc[[kept, corrected, dropped]]
    assert rows.note.tolist() == ["confirmed", "corrected", "dropped"] and not rows.flagged.any()
    # One of two checked suspects was right after all, so the others are a little less suspect.
    assert 0.5 < result_of(tmp_path / "fit")["estimated_noise_rate"] * N / (WRONG.sum() - 3) < 1

    command("clean", "--flagged", workdir=tmp_path / "fit", output=tmp_path / "clean.csv")
    labels = followed(tmp_path / "fit")
    assert labels[[kept, dropped]].tolist() == [NAMES[GIVEN[kept]], ""]
    before, after = (
        p.read_bytes().decode("utf-16").split("\r\n")
        for p in (fitted / "t.csv", tmp_path / "clean.csv")
    )
    assert after == [
        before[0],
        *(a + b[b.index(";") :] for a, b in zip(labels, before[1:], strict=False)),
        "",
    ]
    with pytest.raises(InputError, match="replaces nothing"):
        command("clean", workdir=tmp_path / "fit", output=fitted / "t.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [("400,no", "from 0 to 399"), ("1,yess", "Did you mean yes"), ("1,no\n1,yes", "two different")],
)
def test_bad_decisions_get_one_message(again, tmp_path, text, message):
    (tmp_path / "d.csv").write_text(f"row,label\n{text}\n")
    with pytest.raises(InputError, match=message):
        again(decisions=tmp_path / "d.csv")


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.jsonl", "t.csv.gz"])
def test_clean_keeps_the_format(fitted, command, tmp_path, name):
    frame = pd.read_csv(fitted / "t.csv", sep=";", encoding="utf-16").assign(n=np.arange(N) / 4)
    write, read = {
        "t.parquet": (frame.to_parquet, pd.read_parquet),
        "t.xlsx": (lambda p: frame.to_excel(p, index=False), pd.read_excel),
        "t.jsonl": (
            lambda p: frame.to_json(p, orient="records", lines=True),
            lambda p: pd.read_json(p, lines=True),
        ),
        "t.csv.gz": (lambda p: frame.to_csv(p, index=False), pd.read_csv),
    }[name]
    write(tmp_path / name)
    flags = {"dataset": tmp_path / name, "output": tmp_path / f"c{name}"}
    command("clean", "--flagged", workdir=fitted / "fit", **flags)
    pd.testing.assert_frame_equal(
        read(tmp_path / f"c{name}"), frame.assign(label=followed(fitted / "fit").tolist())
    )


def test_a_damaged_fit_is_repaired_or_named(again, fitted, tmp_path):
    folder = tmp_path / "fit"
    (folder / "suspects.csv").unlink()
    assert "lost suspects.csv" in again()
    assert (folder / "suspects.csv").read_bytes() == (fitted / "fit/suspects.csv").read_bytes()
    (folder / "model.npz").write_bytes((folder / "model.npz").read_bytes()[:99])
    with pytest.raises(InputError, match=r"model\.npz is missing or damaged"):
        again()


@pytest.mark.parametrize(("file", "key"), [("model.json", "weights"), ("config.json", "data")])
def test_a_missing_key_is_one_message(again, fitted, tmp_path, file, key):
    stored = json.loads((tmp_path / "fit" / file).read_text())
    (tmp_path / "fit" / file).write_text(json.dumps({k: v for k, v in stored.items() if k != key}))
    with pytest.raises(InputError, match=f"{file} is damaged: it has no '{key}'"):
        rc.load(tmp_path / "fit").predict(fitted / "t.csv")


@pytest.mark.slow
def test_votes_as_columns_or_as_a_long_table_give_one_consensus(command, tmp_path):
    random = np.random.RandomState(1)
    votes = {
        name: NAMES[TRUTH ^ (random.rand(N) > skill)]
        for name, skill in zip("abc", (0.9, 0.75, 0.5), strict=True)
    }
    frame = pd.DataFrame({"key": [f"k{i}" for i in range(N)], "text": TEXTS, **votes})
    frame.loc[:99, "a"] = frame.loc[0, ["b", "c"]] = None
    frame.to_csv(tmp_path / "wide.csv", index=False)
    frame[["key", "text"]].to_csv(tmp_path / "items.csv", index=False)
    long = (
        frame.melt("key", list("abc"), "annotator", "label")
        .dropna()
        .rename(columns={"key": "item"})
    )
    (tmp_path / "votes.csv").write_text(long.to_csv(index=False) + "gone,a,no\n")
    command(
        "fit",
        dataset=tmp_path / "wide.csv",
        label="a:b:c",
        workdir=tmp_path / "wide",
        encoder="none",
    )
    flags = {"dataset": tmp_path / "items.csv", "votes": tmp_path / "votes.csv", "id": "key"}
    output = command("fit", **flags, workdir=tmp_path / "long", encoder="none")
    assert "unknown items are left out: 'gone'" in output and "no vote" in output
    for name in ("wide", "long"):
        assert np.mean(suspects_of(tmp_path / name).suggested_label == NAMES[TRUTH]) > 0.98
        people = pd.read_csv(tmp_path / name / "annotators.csv").set_index("annotator").sort_index()
        assert people.votes.tolist() == [300, 399, 399]
        assert people.accuracy.tolist() == pytest.approx([0.9, 0.75, 0.5], abs=0.06)


@pytest.fixture
def photographs(tmp_path):
    """Stripes across or down. One is in the wrong folder, and a test picture is in both."""
    random = np.random.RandomState(1)
    for split, count in (("train", 40), ("test", 12)):
        for i in range(count):
            stripes = np.sin(np.arange(60) / random.uniform(1, 2)) * 80 + random.randint(
                100, 150, (60, 60)
            )
            folder = tmp_path / "photos" / split / "ab"[i % 2 != (i == 7 and split == "train")]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray((stripes.T if i % 2 else stripes).astype(np.uint8)).save(
                folder / f"{i}.png"
            )
    shutil.copy(tmp_path / "photos/test/a/0.png", tmp_path / "photos/test/b/copy.png")
    return tmp_path / "photos"


def test_pictures_from_a_folder_or_a_table_are_embedded_once(photographs, monkeypatch):
    from_folder = pipeline.load(str(photographs), reading=Reading(encoder="none"))
    paths = [f"photos/{name}" for name in from_folder.ids[1]]
    table = photographs.parent / "t.csv"
    pd.DataFrame({"path": paths, "label": from_folder.train.labels}).to_csv(table, index=False)
    monkeypatch.setattr("robust_clip.data.features.descriptors.describe", None)
    assert_array_equal(
        pipeline.load(str(table), reading=Reading(encoder="none")).train.store,
        from_folder.train.store,
    )


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["none", "facebook/dinov2-small"])
def test_photographs_from_fit_to_predict(photographs, command, tmp_path, encoder):
    command("fit", dataset=photographs, workdir=tmp_path / "fit", encoder=encoder)
    assert rc.load(tmp_path / "fit").suspects.file[0] == "train/a/7.png"
    assert pd.read_csv(tmp_path / "fit/test_suspects.csv").file[0] == "test/b/copy.png"
    ((first, second),) = result_of(tmp_path / "fit")["conflicts"]
    assert (first["id"], second["id"]) == ("test/a/0.png", "test/b/copy.png")
    assert set(rc.load(tmp_path / "fit").predict(photographs / "train/b")) == {"b"}


@pytest.mark.slow
def test_a_text_encoder_is_recorded_and_must_be_the_same_to_predict(tmp_path):
    import huggingface_hub

    from robust_clip.data.features import encoders

    frame = pd.DataFrame({"text": TEXTS, "label": TRUTH})
    run = rc.train(frame, encoder=encoders.ENGLISH, model="linear", workdir=tmp_path / "run")
    assert_array_equal(
        run.predict(pd.DataFrame({"text": [f"The {t}" for t in TEXTS[:9]]})), TRUTH[:9]
    )
    stored = json.loads((tmp_path / "run/config.json").read_text())["data"]["encoding"][
        "text_encoder"
    ]
    found = huggingface_hub.hf_hub_download(
        stored["name"], "config.json", revision=stored["revision"]
    )
    folder = shutil.copytree(found.removesuffix("config.json"), tmp_path / "encoder")
    run = rc.train(frame, encoder=folder, model="linear")
    (folder / "config.json").write_text("{}")
    with pytest.raises(InputError, match="gone or changed"):
        run.predict(pd.DataFrame({"text": ["something new"]}))


@pytest.mark.slow
def test_a_failed_download_is_one_message(python, server, tmp_path):
    pd.DataFrame({"text": TEXTS, "label": TRUTH}).to_csv(tmp_path / "t.csv", index=False)
    flags = [f"--dataset={tmp_path}/t.csv", f"--workdir={tmp_path}/fit"]
    output = python.run(
        "-m",
        "robust_clip",
        "fit",
        *flags,
        code=2,
        HF_ENDPOINT=server.url,
        HF_HOME=str(tmp_path),
        HF_HUB_CACHE=str(tmp_path),
    )
    assert "--encoder=none" in output and "Traceback" not in output
