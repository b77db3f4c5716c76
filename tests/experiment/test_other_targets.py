"""Whole runs on tags, words and pairs."""

import io
import json
import signal

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import robust_clip as rc
from robust_clip._src.errors import Incompatible, InputError, Stopped
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from robust_clip.runs import recorder
from tests import tiny_models as tiny

RANDOM, SIZE = np.random.RandomState(0), 240
X = RANDOM.randn(SIZE, 4)
NAMES = np.array(["ant", "bee", "cat"])
TAGS = [NAMES[row].tolist() for row in X[:, :3] > 0.3]
PAIRS = RANDOM.randn(SIZE, 2, 4)
PAIRS = np.where(PAIRS[:, :1, :1] > PAIRS[:, 1:, :1], PAIRS, PAIRS[:, ::-1])
KINDS = {"goal": "B-SPORT", "coach": "B-SPORT", "bank": "B-MONEY", "tax": "B-MONEY"}
VOCABULARY = [*KINDS, "the", "of", "is", "stocks"]
SENTENCES = [RANDOM.choice(VOCABULARY, RANDOM.randint(3, 6)).tolist() for _ in range(SIZE)]
LABELS = [[KINDS.get(word, "O") for word in sentence] for sentence in SENTENCES]
STATES = RANDOM.randn(SIZE, 5, 3)
OF_STATES = np.where(np.arange(5) < 2 + np.arange(SIZE)[:, None] % 4, STATES.argmax(2), -100)
ARRAYS = {"tags": (X, TAGS), "tokens": (STATES, OF_STATES), "preference": PAIRS}
LINEAR = {"model": "linear", "learning_rate": 0.1, "epochs": 12, "batch_size": 64, "quiet": True}
TEXTS = pd.DataFrame({"prompt": [" ".join(s) for s in SENTENCES[:40]], "chosen": "goal"})
TEXTS["rejected"] = RANDOM.choice(["the tax", "bank of the banks"], 40)
TAGGED = pd.DataFrame({"text": list(map(" ".join, SENTENCES[:40])), "label": TAGS[:40]})
OF_TEXT = {"tags": TAGGED, "tokens": (SENTENCES[:40], LABELS[:40]), "preference": TEXTS}


def as_file(folder, target):
    x = {"tags": X, "tokens": STATES, "preference": PAIRS}[target]
    y = {"tags": {"y": X[:, :3] > 0.3}, "tokens": {"y": OF_STATES}}.get(target, {})
    np.savez(folder / f"{target}.npz", x=x, **y)
    return folder / f"{target}.npz"


def pretrained(family="bert", **flags):
    return {"model": f"hf:{tiny.FOLDER / family}", "quiet": True} | flags


@pytest.mark.parametrize("target", ARRAYS)
def test_adaptive_learns_through_noise_and_suspects_each_wrong_label(target, tmp_path):
    flags = LINEAR | {"method": "adaptive", "noise_rate": 0.15, "example_history": True}
    run = rc.train(ARRAYS[target], target=target, workdir=tmp_path, export_labels=True, **flags)
    assert run.result["test_accuracy"] > 0.85
    suspects = rc.load(tmp_path).suspects
    wrong = (suspects.given_label != suspects.clean_label).to_numpy()
    assert wrong.mean() == pytest.approx(run.result["realized_noise_rate"])
    assert 0.1 < wrong.mean() < 0.2 and rc.metrics.auc(suspects.score, wrong) > 0.9
    if target == "tags":
        has = [tag in TAGS[row] for row, tag in zip(suspects.row, suspects.tag, strict=True)]
        assert_array_equal(suspects.clean_label == "present", has)
        assert [json.loads(tags) for tags in run.examples.clean_label] == [
            TAGS[row] for row in run.examples.row
        ]
    if target == "tokens":
        assert_array_equal(suspects.clean_label, OF_STATES[suspects.row, suspects.position])


def test_tags_are_predicted_in_the_form_that_they_were_given(command, tmp_path):
    run = rc.train((X, TAGS), target="tags", clip="cl", **LINEAR)
    new = np.array([[3, -3, 3, 0], [-3, -3, -3, 0]])
    assert run.predict(new).tolist() == [["ant", "cat"], []]
    scaled = run.result["logit_scale"] * run.predict_logits(new)
    assert_allclose(run.predict_proba(new), special.expit(scaled))
    run = rc.train(as_file(tmp_path, "tags"), target="tags", workdir=tmp_path / "run", **LINEAR)
    assert run.predict(new).tolist() == [[1, 0, 1], [0, 0, 0]]
    np.savez(tmp_path / "new.npz", x=new)
    said = command("predict", workdir=run.workdir, dataset=tmp_path / "new.npz")
    table = pd.read_csv(io.StringIO(said[said.index("prediction,") :]))
    assert table.prediction.tolist() == ['["0", "2"]', "[]"]
    assert_allclose(table[["p_0", "p_1", "p_2"]], run.predict_proba(new), rtol=1e-6)


def test_a_pair_has_two_rewards_and_equal_ones_are_a_tie():
    run = rc.train(PAIRS, target="preference", **LINEAR)
    new = np.array([[[1, 0, 0, 0], [-1, 0, 0, 0]]] * 3, float)
    new[1], new[2, 1] = new[1, ::-1].copy(), new[2, 0]
    assert run.predict(new).tolist() == ["chosen", "rejected", "tie"]
    assert_allclose(run.predict_logits(new)[0], run.predict_logits(new)[1, ::-1], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        *(
            {"loss": name}
            for name in ("sigmoid", "ramp", "unhinged", "barrier_hinge", "cdpo", "rdpo")
        ),
        *({"clip": name} for name in ("global", "per_example", "l", "cl")),
        *({"method": name} for name in ("elr", "sop")),
        {"label_smoothing": 0.1, "validation_fraction": 0.2, "ema": 0.9},
    ],
    ids=str,
)
def test_losses_and_clips_learn_flipped_pairs_and_the_other_targets(flags):
    for target in ["preference"] if "loss" in flags else ARRAYS:
        run = rc.train(ARRAYS[target], target=target, noise_rate=0.1, **LINEAR | flags)
        assert run.result["test_accuracy"] > 0.75, target


class Layer(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.outputs)(x)


@pytest.mark.parametrize("model", ["linear", pytest.param(Layer, marks=pytest.mark.slow)])
def test_a_slow_model_under_the_clip_learns_that_tags_are_rare(model):
    """From a bias of 0, the linear model is right on only 71% of these tags."""
    random = np.random.RandomState(0)
    causes = random.randn(2000, 20)
    x, tags = causes @ random.randn(20, 300), causes[:, :4] + random.logistic(size=(2000, 4)) > 2
    flags = {"target": "tags", "model": model, "clip": "cl", "eval_every": 30, "quiet": True}
    assert rc.train((x, tags), **flags).result["test_accuracy"] > 0.8


def test_asl_learns_tags():
    run = rc.train((X, TAGS), target="tags", loss="asl", **LINEAR)
    assert run.result["test_mean_average_precision"] > 0.95


class Tagger(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.outputs)(nn.Embed(8, 6)(x["ids"]))


class Reward(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not train)(x))[:, 0]


@pytest.mark.slow
def test_a_users_own_models_read_a_sentence_whole_and_a_pair_item_by_item():
    ids = RANDOM.randint(8, size=(SIZE, 6))
    flags = LINEAR | {"model": Tagger, "target": "tokens", "clip": "cl"}
    run = rc.train(({"ids": ids}, np.array(["O", "B-A", "B-B", "O"])[ids % 4]), **flags)
    assert run.result["test_f1"] == 1
    assert run.predict({"ids": np.arange(6)[None]})[0] == ["O", "B-A", "B-B", "O", "O", "B-A"]
    run = rc.train(PAIRS, target="preference", **LINEAR | {"model": Reward()})
    assert run.result["test_accuracy"] > 0.9
    with pytest.raises(InputError, match=r"logits of shape \(7, 3\), and gave \(7,\)"):
        rc.train((X, TAGS), target="tags", model=Reward())


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pretrained(),
        pretrained(train_layers=1, method="adaptive"),
        {"encoder": str(tiny.FOLDER / "bert"), "model": "mlp", "quiet": True},
    ],
)
def test_words_are_learnt_and_predicted_in_sentences_longer_than_the_model(
    command, tmp_path, flags
):
    long = [word for sentence in SENTENCES[:12] for word in sentence]
    data = [*SENTENCES, long], [*LABELS, [KINDS.get(word, "O") for word in long]]
    flags |= {
        "max_length": 8,
        "learning_rate": 0.01,
        "epochs": 20,
        "eval_every": 20,
        "batch_size": 32,
    }
    run = rc.train(data, target="tokens", workdir=tmp_path / "run", **flags)
    # Frozen random layers do not tell every word apart.
    assert run.result["test_f1"] > 0.9
    assert rc.metrics.entity_f1(run.predict(SENTENCES), LABELS) > 0.9
    # Six words fill a window, which is too short to spare any for context.
    halves = RANDOM.choice(VOCABULARY[:-1], (3, 6)).tolist()
    *apart, whole = run.predict_logits([*halves, np.ravel(halves).tolist()])
    assert_allclose(whole, np.concatenate(apart), atol=1e-4)
    (tmp_path / "new.conll").write_text("\n\n".join(map("\n".join, SENTENCES[:2])))
    said = command("predict", workdir=run.workdir, dataset=tmp_path / "new.conll")
    table = pd.read_csv(io.StringIO(said[said.index("prediction,") :]))
    assert table[["prediction", "row", "position", "word"]].values.tolist() == [
        [label, row, position, SENTENCES[row][position]]
        for row, labels in enumerate(run.predict(SENTENCES[:2]))
        for position, label in enumerate(labels)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target, family, flags",
    [
        *(("tokens", family, {}) for family in tiny.OF_TEXT),
        ("tokens", "bert", {"train_layers": 0, "clip": "cl"}),
        ("tags", "distilbert", {"clip": "cl"}),
        ("preference", "bert", {"train_layers": 1, "method": "adaptive"}),
        ("preference", "roberta", {}),
    ],
)
def test_transformers_loads_an_export_and_predicts_the_same(
    command, tmp_path, target, family, flags
):
    import transformers

    flags = pretrained(family, max_steps=2, learning_rate=0.01, **flags)
    run = rc.train(OF_TEXT[target], target=target, workdir=tmp_path / "run", **flags)
    command("export", workdir=run.workdir, output=(folder := tmp_path / "model"))
    tokenize = transformers.AutoTokenizer.from_pretrained(folder)
    if target == "tokens":
        kind = transformers.AutoModelForTokenClassification
        model, loading = kind.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
        for sentence, ours in zip(SENTENCES, run.predict_proba(SENTENCES[:9]), strict=False):
            inputs = tokenize(sentence, is_split_into_words=True, return_tensors="pt")
            firsts = list(map(inputs.word_ids().index, range(len(sentence))))
            assert_allclose(model(**inputs).logits[0, firsts].softmax(1).detach(), ours, atol=1e-5)
        return
    pipeline = transformers.pipeline(
        "text-classification", str(folder), top_k=None, truncation=True
    )
    if target == "tags":
        theirs = [{x["label"]: x["score"] for x in row} for row in pipeline(list(TAGGED.text))]
        assert_allclose(pd.DataFrame(theirs)[run.classes], run.predict_proba(TAGGED), atol=1e-5)
        return
    rewards = [
        [pipeline([{"text": row.prompt, "text_pair": text}])[0][0]["score"] for text in row[2:]]
        for row in TEXTS.itertuples()
    ]
    assert_allclose(special.softmax(rewards, 1), run.predict_proba(TEXTS), atol=1e-5)


def regular_mistakes(target):
    """Data whose wrong labels follow the features, its true labels, and some of those as checks."""
    if target == "tags":  # Most ants that are also bees have lost their tag.
        truth = X[:, :3] > 0
        given = truth & ~((np.arange(3) == 0) & (X[:, 1:2] > 0.3))
        return (X, given), (X, truth), {row: truth[row] for row in range(80)}
    if target == "tokens":
        given = np.where((OF_STATES == 2) & (STATES[..., 0] > -0.5), 0, OF_STATES)
        return (STATES, given), ARRAYS[target], {row: OF_STATES[row] for row in range(60)}
    flipped = PAIRS[:, 0, 1] - PAIRS[:, 1, 1] < -0.8
    checked = {row: "rejected" if flipped[row] else "chosen" for row in range(80)}
    return np.where(flipped[:, None, None], PAIRS[:, ::-1], PAIRS), PAIRS, checked


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize("target", ARRAYS)
def test_checked_rows_teach_the_mistakes_of_the_others(target, model):
    data, truth, checked = regular_mistakes(target)
    flags = LINEAR | {"target": target, "test_data": truth, "model": model, "learning_rate": 0.03}
    plain, taught = rc.train(data, **flags), rc.train(data, checked=checked, **flags)
    assert 1 - taught.result["test_accuracy"] < 0.7 * (1 - plain.result["test_accuracy"])
    assert set(taught.suspects.row[taught.suspects.note.notna()]) == set(checked)


@pytest.mark.slow
@pytest.mark.parametrize("target", OF_TEXT)
@pytest.mark.parametrize("judge", [None, str(tiny.FOLDER / "roberta")])
def test_a_pretrained_model_judges_texts(target, judge):
    labels = {"tags": TAGS, "tokens": LABELS, "preference": ["chosen"] * 40}[target]
    flags = pretrained(max_steps=1, judge=judge, checked=dict(enumerate(labels[:10])))
    suspects = rc.train(OF_TEXT[target], target=target, **flags).suspects
    assert set(suspects.note[suspects.row < 10]) == {"confirmed"} and suspects.belief.std() > 0
    if target == "tokens":
        words = [SENTENCES[row][place] for row, place in suspects[["row", "position"]].values]
        assert suspects.word.tolist() == words


def checks(tmp_path, target, content):
    (tmp_path / "checked.csv").write_text(content)
    flags = {"dataset": ARRAYS[target], "test_data": ARRAYS[target], "target": target}
    return task.prepare(Settings.of(checked=tmp_path / "checked.csv", **flags)).checks


def test_a_file_of_checks_has_whole_lists_or_single_labels(tmp_path):
    found = checks(tmp_path, "tags", 'row,label\n0,"[""ant"", ""cat""]"\n1,[]\n2,\n3,<drop>\n')
    assert found.truth[:3].tolist() == [[1, 0, 1], [0, 0, 0], [-1, -1, -1]]
    assert np.flatnonzero(found.dropped).tolist() == [3]
    found = checks(tmp_path, "tags", "row,tag,label\n0,bee,present\n0,cat,absent\n")
    assert found.truth[0].tolist() == [-1, 1, 0]
    found = checks(tmp_path, "tokens", "row,position,label\n0,,2 1\n1,2,0\n")
    assert found.truth[:2].tolist() == [[2, 1, -1, -1, -1], [-1, -1, 0, -1, -1]]
    found = checks(tmp_path, "preference", "row,label\n0,rejected\n1,Chosen\n2,tie\n")
    assert found.truth[:3].tolist() == [1, 0, -1] and found.dropped[2]


@pytest.mark.parametrize(
    "target, content, message",
    [
        ("tags", "row,label\n0,cats\n", "'cats' is none of"),
        ("tags", "row,label\n0,cat\n0,ant\n", "contradicts"),
        ("tokens", "row,label\n0,0 0 0 0 0 0\n", "6 labels for 5 words"),
        ("preference", "row,label\n240,chosen\n", "numbered 0 to 239"),
        ("preference", "row,label\n1,\n2,\n", "decides no row"),
    ],
)
def test_checks_that_cannot_be_placed_get_one_message(tmp_path, target, content, message):
    with pytest.raises(InputError, match=message):
        checks(tmp_path, target, content)


@pytest.mark.parametrize(
    "target, flags, message",
    [
        ("tags", {"objective": "auc"}, "--objective=auc cannot be used with --target=tags"),
        ("tags", {"loss": "cdpo"}, "for --target=preference"),
        ("class", {"loss": "asl"}, "for --target=tags"),
        ("class", {"noise": "missing"}, "for --target=tags"),
        ("tags", {"method": "coteaching"}, "needs one class for each example"),
        ("tokens", {"method": "forward"}, "needs one class for each example"),
        ("tokens", {"noise": "missing", "noise_rate": 0.2}, "labels such as B-PER"),
        ("tokens", {"model": "cnn"}, "cannot read this data"),
        ("tokens", {"dataset": (SENTENCES, LABELS)}, "Words need a pretrained model"),
        ("preference", {"noise": "pair"}, "the choices are symmetric"),
        ("preference", {"mixup": 1}, "--mixup cannot"),
        ("preference", {"dataset": "digits"}, "has one class for each example"),
        ("preference", {"dataset": TEXTS}, "need a pretrained model"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(target, flags, message):
    with pytest.raises(Incompatible, match=message):
        task.prepare(Settings.of(**{"dataset": ARRAYS.get(target), "target": target} | flags))


def test_test_rows_that_copy_training_rows_are_named():
    short = [row for row, words in enumerate(SENTENCES) if len(words) == 3][:30]
    copies = [SENTENCES[row] for row in short], [LABELS[row] for row in short]
    for flags in (
        {"target": "preference", "dataset": PAIRS, "test_data": PAIRS[:30]},
        {"target": "tokens", "dataset": (SENTENCES, LABELS), "test_data": copies},
    ):
        model = f"hf:{tiny.FOLDER / 'bert'}" if flags["target"] == "tokens" else "linear"
        assert "30 of the 30 rows" in str(task.prepare(Settings.of(model=model, **flags)).notes)


def test_pairs_that_share_a_prompt_or_an_item_stay_on_one_side_of_the_split():
    prompts = np.arange(120) // 6
    frame = pd.DataFrame({"chosen": [f"good {p} {p}x" for p in prompts]})
    frame["rejected"] = [f"bad {row} {row}x" for row in range(120)]
    for data in (frame, frame.assign(prompt=[f"what is {p}" for p in prompts], chosen="fine")):
        found = task.prepare(Settings.of(dataset=data, target="preference", encoder="none"))
        assert not set(prompts[found.train.rows]) & set(prompts[found.test.rows])


def test_a_pair_under_several_prompts_stays_on_one_side_and_so_does_a_prompt_beside_a_blank():
    rows, sets = np.arange(120), np.arange(120) // 3
    repeated = {"prompt": rows, "chosen": sets, "rejected": sets + 100}
    one_blank = {"prompt": sets, "chosen": rows, "rejected": rows + 200}
    for columns in (repeated, one_blank):
        frame = pd.DataFrame(columns).map("some text {}".format)
        frame.loc[0, "prompt"] = ""
        found = task.prepare(Settings.of(dataset=frame, target="preference", encoder="none"))
        assert not set(sets[found.train.rows]) & set(sets[found.test.rows]) - {0}


@pytest.mark.slow
def test_saved_weights_find_their_columns_and_words():
    still = LINEAR | {"learning_rate": 1e-9, "epochs": 1}
    table = pd.DataFrame(X, columns=list("abcd")).assign(label=TAGS)
    other_texts = TEXTS[:25].assign(rejected=TEXTS.rejected[:25] + " and an ant")
    for flags, first, second in (
        ({"target": "tags"}, table, table[["d", "c", "a", "b", "label"]]),
        ({"target": "preference", "encoder": "none", "group": "none"}, TEXTS, other_texts),
    ):
        earlier = rc.train(first, **flags, **LINEAR)
        later = rc.train(second, init_from=earlier, **flags, **still)
        assert_allclose(later.predict_logits(first), earlier.predict_logits(first), atol=1e-4)
    earlier = rc.train(table, target="tags", **LINEAR)
    classes = rc.train(table.assign(label=X[:, :3].argmax(1)), init_from=earlier, **still)
    assert_array_equal(classes.predict(table), earlier.predict_logits(table).argmax(1))


@pytest.mark.slow
def test_a_class_that_the_model_has_not_learnt_is_not_flagged():
    is_rare = np.arange(SIZE) % 10 == 0  # No feature tells of it.
    flags = LINEAR | {"method": "adaptive", "noise_rate": 0.05}
    tags = rc.train((X, np.column_stack([X[:, 0] > 0, is_rare])), target="tags", **flags).suspects
    of_rare = tags[(tags.tag == 1) & (tags.given_label == "present")]
    assert (of_rare.score > 0.5).all() and not of_rare.flagged.any()
    of_first = tags[tags.tag == 0]
    assert of_first.flagged[of_first.given_label != of_first.clean_label].mean() > 0.7
    rows = rc.train((X, np.where(is_rare, 2, X[:, 0] > 0)), **flags).suspects
    assert rows.flagged.any() and not rows.flagged[rows.given_label == 2].any()


@pytest.mark.slow
def test_a_word_that_looks_like_a_formula_comes_back_as_it_was(tmp_path):
    sentences = [[*words[:-1], "="] for words in SENTENCES[:40]]
    flags = LINEAR | {"encoder": str(tiny.FOLDER / "bert"), "method": "adaptive", "epochs": 1}
    run = rc.train((sentences, LABELS[:40]), target="tokens", workdir=tmp_path, **flags)
    found = run.suspects
    assert found.word.tolist() == [
        sentences[r][p] for r, p in zip(found.row, found.position, strict=True)
    ]
    assert ",'=," in (tmp_path / "suspects.csv").read_text()
    again = rc.train((sentences, LABELS[:40]), target="tokens", init_from=run, **LINEAR)
    assert len(again.predict(sentences[:1])[0]) == len(sentences[0])


@pytest.mark.slow
@pytest.mark.parametrize("target", ARRAYS)
def test_a_stopped_run_goes_on_exactly(target, monkeypatch, final_arrays, tmp_path):
    flags = LINEAR | {"dataset": as_file(tmp_path, target), "target": target, "epochs": 3}
    flags |= {"method": "adaptive", "noise_rate": 0.2, "checkpoint_seconds": 0}
    whole, save = rc.train(workdir=tmp_path / "whole", **flags), recorder.Recorder.save

    def save_and_stop(self, progress, *state):
        save(self, progress, *state)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(recorder.Recorder, "save", save_and_stop)
        rc.train(workdir=tmp_path / "stopped", **flags)
    resumed = rc.train(workdir=tmp_path / "stopped", **flags)
    np.testing.assert_equal(final_arrays(resumed.workdir), final_arrays(whole.workdir))
    assert resumed.suspects.equals(whole.suspects)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target, heading",
    [("tags", "Mean average precision"), ("tokens", "F1"), ("preference", "Accuracy")],
)
def test_a_sweep_is_reported_and_is_the_same_on_four_devices(
    target, heading, command, python, final_arrays, tmp_path
):
    flags = {"dataset": as_file(tmp_path, target), "target": target, "noise_rate": 0.2, "epochs": 2}
    flags |= {"hidden": 5, "dropout": 0.3, "batch_size": 13, "optimizer": "sgd"}
    flags |= {"clip": "none,cl", "method": "supervised,adaptive", "learning_rate": 0.05}
    assert heading in command("sweep", workdir=tmp_path / "one", **flags)
    arguments = [f"--{k}={v}" for k, v in (flags | {"workdir": tmp_path / "four"}).items()]
    python.run("-m", "robust_clip", "sweep", *arguments, JAX_NUM_CPU_DEVICES="4")
    names = [path.parent.name for path in tmp_path.glob("one/*/result.json")]
    assert len(names) == 3
    for name in names:
        theirs = final_arrays(tmp_path / "four" / name)
        for key, array in final_arrays(tmp_path / "one" / name).items():
            assert_allclose(theirs[key], array, rtol=1e-3, atol=1e-4, err_msg=f"{name} {key}")
