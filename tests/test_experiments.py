"""Each script's quick mode, on made-up data of the right shapes."""

import csv
import gzip
import itertools
import runpy
import shutil
import struct

import jax
import numpy as np
import pandas as pd
import pytest

from robust_clip._src.errors import InputError
from robust_clip.data.dataset import Dataset, Split
from robust_clip.training.optimizers import Optimizer


@pytest.fixture
def script(root, tmp_path, monkeypatch):

    def run(path, table, *arguments):
        monkeypatch.syspath_prepend((root / path).parent)
        runpy.run_path(str(root / path))["main"](["--quick", f"--workdir={tmp_path}", *arguments])
        with (tmp_path / "quick/results" / f"{table}.csv").open() as file:
            return list(csv.DictReader(file))

    return run


@pytest.fixture
def data_dir(tmp_path):
    random, folder = np.random.RandomState(0), tmp_path / "data"
    (folder / "tables").mkdir(parents=True)
    labels = (np.arange(100) % 10).astype(np.uint8)
    for split in ("train", "t10k"):
        images = struct.pack(">4I", 2051, 100, 28, 28) + random.bytes(100 * 28 * 28)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, 100) + labels.tobytes()
        )
    rows = [f"{i % 2 + random.randn()},{random.randn()},{i % 2}" for i in range(200)]
    for place in (folder, folder / "tables"):
        (place / "spambase.csv").write_text("\n".join(["a,b,label", *rows]))
    return f"--data_dir={folder}"


@pytest.mark.slow
def test_loss_figures(script, tmp_path):
    rows = script("experiments/loss_figures.py", "loss_figures")
    at_zero = next(row for row in rows if row["figure"] == "figure1" and float(row["x"]) == 0)
    assert float(at_zero["y"]) == pytest.approx(np.log(2), rel=1e-5)
    assert len(list(tmp_path.glob("quick/results/*.png"))) == 11


@pytest.mark.slow
def test_figure_2(script):
    logistic, huber, phuber = script("experiments/menon_figure2.py", "figure2b")
    assert float(logistic["without_outliers"]) == 2
    assert float(logistic["with_outliers"]) == float(huber["with_outliers"]) == 0
    assert float(phuber["with_outliers"]) == float(phuber["without_outliers"]) > 2


@pytest.mark.slow
def test_table_2(script, data_dir):
    rows = script("experiments/menon_table2.py", "table2_mnist", data_dir, "--tau=validated")
    assert [(row["paper"], row["runs"]) for row in rows][::5] == [("91.1", "1"), ("97.8", "1")]


@pytest.mark.slow
def test_the_cifar_table(script, human_labelled):
    rows = script("experiments/cifar_table.py", "cifar_table", human_labelled[0])
    assert [(row["noise"], row["runs"], row["paper"]) for row in rows][2::2] == [
        ("0.4", "1", "61.4"),
        ("human", "1", ""),
    ]


def test_the_full_cifar_table_has_the_papers_figures_for_its_images(script, blobs):
    flags = "--images=cifar100", f"--dataset={blobs(10, (8, 8, 3))}", "--notrain"
    rows = script("experiments/cifar_full.py", "full_cifar100", *flags)
    assert [(row["method"], row["paper"]) for row in rows] == [("PHuber-CE", "44.4"), ("auto", "")]


@pytest.mark.slow
def test_the_full_cifar_table_says_what_each_cell_memorised_and_disputed(script, blobs):
    fixed, auto = script(
        "experiments/cifar_full.py", "full_cifar10", f"--dataset={blobs(10, (8, 8, 3))}"
    )
    assert fixed["runs"] == auto["runs"] == "1" and fixed["paper"] == "83.6"
    assert fixed["wrong_labels_fitted"] and not fixed["disputed"] and auto["disputed"]


@pytest.mark.slow
@pytest.mark.parametrize("table", ["judge_table", "views_table"])
def test_the_tables_of_what_labels_lack(script, human_labelled, table):
    flags = human_labelled if table == "judge_table" else human_labelled[:1]
    rows = script(f"experiments/{table}.py", table, *flags)
    assert len(rows) > 2 and {row["runs"] for row in rows} == {"1"}


@pytest.mark.slow
def test_the_accelerator_check(python, root, tmp_path):
    python.run(root / "benchmarks/accelerator.py", "--quick", f"--workdir={tmp_path}")
    (path,) = tmp_path.glob("quick/results/accelerator_*.csv")
    first, second, *timed = csv.DictReader(path.read_text().splitlines())
    assert first["agrees"] == second["agrees"] == "True"
    assert [float(row["ours"]) > 0 for row in timed] == [True] * 5


@pytest.mark.slow
def test_the_accelerator_check_stops_in_time_and_does_not_pass(python, root, tmp_path):
    flags = "--quick", "--minutes=0.001", f"--workdir={tmp_path}"
    output = python.run(root / "benchmarks/accelerator.py", *flags, code=1)
    assert "mlp, adaptive: not done in time" in output and "fastnet: not timed" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "fastnet, tau 2",
        "tags, adaptive",
        "tokens, fine-tuning",
        "preferences, fine-tuning",
        "fit, folds together",
    ],
)
def test_the_accelerator_check_fails_on_a_device_that_learns_nothing(root, monkeypatch, name):
    monkeypatch.syspath_prepend(root / "benchmarks")
    check = runpy.run_path(str(root / "benchmarks/accelerator.py"))
    reference, untrained = check["on_the_cpu"](name)
    assert check["compare"](name, reference, reference, untrained)["agrees"]
    monkeypatch.setattr(Optimizer, "apply_updates", lambda self, params, updates: params)
    jax.clear_caches()
    try:
        assert not check["compare"](name, check["on_the_device"](name), reference, untrained)[
            "agrees"
        ]
    finally:
        jax.clear_caches()


def test_table_2_reports_cells_that_have_not_run(script, data_dir):
    rows = script("experiments/menon_table2.py", "table2_mnist", data_dir, "--notrain")
    assert [(row["ours"], row["runs"]) for row in rows] == [("", "0")] * 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_the_cifar_flag_files_take_steps_with_resnet_50(
    command, root, blobs, final_arrays, tmp_path, name
):
    files = [f"--flagfile={root}/experiments/flags/{file}.flags" for file in (name, "phuber_ce")]
    small = {"width": 2, "max_steps": 3, "seed": 0, "noise_rate": 0.4, "batch_size": 8}
    command("sweep", *files, dataset=blobs(3, (8, 8, 3)), workdir=tmp_path, **small)
    arrays = final_arrays(tmp_path / "seed=0")
    assert arrays["params.block3_2_c_norm.scale"].any() and arrays["optimizer.clip.step"] == 3


@pytest.mark.slow
def test_poster_table_and_cnn(script, data_dir, blobs):
    rows = script("experiments/poster_table.py", "poster_table", data_dir)
    assert [(row["poster"], row["runs"]) for row in rows][:2] == [("82.3", "2"), ("72.6", "2")]
    options = [
        f"--airplane_horse={blobs(2, (16, 16, 3))}",
        "--priors=1:0,0.65:0.45",
        "--objective=ber",
    ]
    rows = script("experiments/poster_cnn.py", "poster_cnn", data_dir, *options)
    assert [(row["pi"], row["runs"]) for row in rows] == [("1", "1")] * 2 + [("0.65", "1")] * 2


def test_bold_marks_follow_a_one_sided_t_test(root):
    leaders = runpy.run_path(str(root / "experiments/poster_table.py"))["leaders"]
    # With 4 degrees of freedom the critical t is 2.13, and a gap of 1 is a t of 1.22.
    assert leaders([[8.4, 9.4, 10.4], [10, 11, 12], [8.1, 9.1, 10.1]]) == [True, True, False]


def test_poster_tables_are_downloaded_and_checked(root, server, tmp_path):
    module = runpy.run_path(str(root / "experiments/poster_table.py"))
    bodies = {
        "mushroom": ("m.data", b"p,x\ne,?\n", 0),
        "twonorm": ("t.tsv.gz", gzip.compress(b"a\ttarget\n1.5\t0\n2\t1\n"), -1),
    }
    for name, (file, body, column) in (bodies | {"spambase": ("s.data", b"<html>", -1)}).items():
        server.files[f"/{file}"] = body
        module["SOURCES"][name] = module["Source"](f"{server.url}/{file}", (2, 2), column, "")
    assert module["table_file"]("mushroom", tmp_path).read_text() == "label,1\np,x\ne,?\n"
    assert module["table_file"]("twonorm", tmp_path).read_text() == "a,label\n1.5,0\n2,1\n"
    with pytest.raises(InputError, match="not the spambase table"):
        module["table_file"]("spambase", tmp_path)


@pytest.mark.slow
def test_the_label_noise_benchmark_runs(script):
    methods = "CE;CE, stopped early;Logistic regression;GCE, 0.7;Forward;auto;Equal information"
    rows = script("benchmarks/label_noise.py", "noise", f"--methods={methods}")
    assert [row["method"] for row in rows] == methods.split(";")
    assert float(rows[2]["accuracy"]) > 70 and rows[2]["at_an_end"] == "False"


def test_a_rivals_search_ends_between_two_settings_that_are_no_better(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "benchmarks")
    elr = runpy.run_path(str(root / "benchmarks/noise_methods.py"))["METHODS"]["ELR"]
    chosen = elr.climb(lambda tried: -abs(tried["elr_strength"] - 50) + tried["elr_momentum"])
    assert chosen == {"elr_strength": 47, "elr_momentum": 0.99} and elr.at_an_end(chosen)
    assert not elr.at_an_end(chosen | {"elr_momentum": 0})


@pytest.mark.slow
def test_the_benchmark_of_verdicts_runs(script):
    assert script("benchmarks/verdicts.py", "verdicts_generated")[-1]["problems"] == "7"


@pytest.mark.slow
def test_the_benchmark_of_checked_rows_runs(script, tmp_path):
    rows = script("benchmarks/checked_rows.py", "checked_rows", "--nopeer")
    assert len(rows) == 11 and min(float(row["accuracy"]) for row in rows) > 60
    assert (tmp_path / "quick/results/checked_rows.png").exists()


@pytest.mark.slow
def test_the_ablations_run(script):
    rows = script("benchmarks/ablations.py", "ablations", "--methods=auto, budget=1;adaptive")
    assert [float(row["digits, symmetric 0.2"]) > 0 for row in rows] == [True, True]


@pytest.mark.slow
def test_the_benchmarks_run(script, data_dir):
    (row,) = script("benchmarks/fit.py", "fit", data_dir, "--nopeer")
    assert float(row["accuracy"]) > 50
    rows = script("benchmarks/speed.py", f"speed_jax{jax.__version__}", "--parts=clips")
    memory = [float(row["median"]) for row in rows if "memory" in row["measure"]]
    assert len(memory) == 3 and max(memory) < 1.01


@pytest.mark.slow
def test_the_embeddings_file_is_built_as_the_benchmarks_read_it(root, tmp_path, monkeypatch):
    x = np.random.RandomState(0).randint(256, size=(15, 32, 32, 3), dtype=np.uint8)
    x[10], truth = x[0], np.arange(10)
    splits = Split.whole(x[:10], truth), Split.whole(x[10:], truth[:5])
    given = {"worst": (truth + 1) % 10, "aggregate": (truth + 2) % 10}
    monkeypatch.setattr(
        "robust_clip.data.datasets.cifar_n.read",
        lambda name, _: Dataset(*splits, tuple("abcdefghij"), noisy_labels=given[name]),
    )
    main = runpy.run_path(str(root / "benchmarks/embeddings.py"))["main"]
    main(["--quick", f"--workdir={tmp_path}"])
    built = np.load(tmp_path / "quick/cifar10n_embeddings.npz")
    assert built["x_train"].shape == (8, 384) and built["y_test"].tolist() == [0, 1, 2, 3]
    assert np.flatnonzero((built["x_train"] == built["x_test"][0]).all(1)).tolist() == [0]
    assert [built[f"y_train{name}"][0] for name in ("", "_aggregate", "_clean")] == [1, 2, 0]
    with pytest.raises(InputError, match="exists already"):
        main(["--quick", f"--workdir={tmp_path}"])


@pytest.mark.slow
def test_the_scale_benchmark_runs(root, python, tmp_path):
    python.run(root / "benchmarks/scale.py", "--quick", f"--workdir={tmp_path}")
    with (tmp_path / "quick/results/scale.csv").open() as file:
        peaks = {row["job"]: float(row["peak_gb"]) for row in csv.DictReader(file)}
    assert 0 < peaks["find_label_errors"] <= peaks["fit"] < 2
    assert 0 < peaks["posterior"] <= peaks["fit with checks"] < 2


@pytest.mark.slow
def test_the_benchmark_of_tags_words_and_pairs_runs(script, root, tmp_path, monkeypatch):
    for name in ("ENGLISH", "MULTILINGUAL"):
        tiny = str(root / "tests/fixtures/pretrained/bert")
        monkeypatch.setattr(f"robust_clip.data.features.encoders.{name}", tiny)
    words = np.random.RandomState(0).choice(["goal", "bank", "tax", "of", "the"], (120, 6))
    texts, labels = list(map(" ".join, words)), np.where(words == "tax", "B-A", "O").tolist()
    tags = [sorted({"goal", "bank"} & set(row)) for row in words.tolist()]
    tables = {
        "arguments": {"chosen": texts, "rejected": texts[::-1]},
        "emotions": {"text": texts, "label": tags, "clean_label": tags},
        "wikigold": {"tokens": words.tolist(), "label": labels, "clean_label": labels},
    }
    (tmp_path / "targets").mkdir()
    for name, split in itertools.product(tables, ("train", "test")):
        path = tmp_path / f"targets/{name}_{split}.jsonl.gz"
        pd.DataFrame(tables[name]).to_json(path, orient="records", lines=True)
    flags = f"--data_dir={tmp_path}", "--sets=wikigold", "--nopeer"
    rows = script("benchmarks/targets.py", "targets", *flags)
    assert [row["method"] for row in rows][2:5] == ["adaptive", "replaced", "checked"]


@pytest.fixture
def human_labelled(blobs, tmp_path):
    """The flags that give a script ten classes of images, human labels and a judge's features."""
    arrays = dict(np.load(blobs(10, (8, 8, 3))))
    np.savez(tmp_path / "c.npz", y_worst=np.roll(arrays["y_train"], 1), **arrays)
    np.save(tmp_path / "features.npy", np.eye(10)[arrays["y_train"]])
    return f"--dataset={tmp_path}/c.npz", f"--features={tmp_path}/features.npy"


@pytest.mark.slow
def test_cifar_10n_resumes_from_its_scores_without_its_workdir(script, human_labelled, tmp_path):
    def run(*flags):
        return script("experiments/cifar10n.py", "cifar10n", *human_labelled, "--seeds=1", *flags)

    assert [row["runs"] for row in run("--shard=0/2")] == ["1", "0"] * 3
    shutil.rmtree(tmp_path / "quick/cifar10n")
    rows = run("--data_dir=elsewhere")
    assert [row["runs"] for row in rows] == ["1"] * 6
    assert len(list(tmp_path.glob("quick/cifar10n/*/result.json"))) == 3
    # Every given label is wrong, and every row is checked.
    assert rows[4]["judge_target_accuracy"] == "100" and rows[0]["judge_target_accuracy"] == ""


@pytest.mark.slow
def test_the_recipe_for_cifar_100_is_chosen_without_test_scores(script, blobs, tmp_path):
    dataset = f"--dataset={blobs(10, (8, 8, 3))}"
    rows = script("experiments/cifar100_recipe.py", "cifar100_recipe", dataset)
    assert [row["learning_rate"] for row in rows] == ["0.12", "0.06", "0.24"]
    assert all(row["validation_accuracy"] for row in rows)
    assert "test_acc" not in (tmp_path / "quick/results/cifar100_recipe_runs.jsonl").read_text()


def test_a_damaged_file_of_scores_is_named_and_left_alone(script, blobs, tmp_path):
    path = tmp_path / "quick/results/cifar100_recipe_runs.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text("<<<<<<< HEAD\n")
    with pytest.raises(InputError, match=r"cifar100_recipe_runs\.jsonl cannot be read"):
        script("experiments/cifar100_recipe.py", "", f"--dataset={blobs(10, (8, 8, 3))}")
    assert path.read_text() == "<<<<<<< HEAD\n"
