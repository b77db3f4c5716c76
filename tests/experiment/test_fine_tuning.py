import dataclasses
import json
import sys

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.experiment import fine_tuning, task
from robust_clip.experiment.settings import Settings
from robust_clip.training import clips, feed, loop
from robust_clip.training.named_arrays import flatten
from tests import tiny_models as tiny

BERT, VIT = (f"hf:{tiny.FOLDER / name}" for name in ("bert", "vit"))
TOPICS = {"money": ["bank", "stock", "profit", "tax"], "sport": ["goal", "match", "coach"]}
QUICK = {"model": BERT, "batch_size": 16, "epochs": 20, "learning_rate": 0.003, "quiet": True}


def news(rows=80, words=(3, 6)):
    random, labels = np.random.RandomState(0), np.resize(list(TOPICS), rows)
    texts = [" ".join(random.choice(TOPICS[name], random.randint(*words))) for name in labels]
    return pd.DataFrame({"id": np.arange(rows) + 100, "text": texts, "label": labels})


def pictures(rows=40):
    x = np.random.RandomState(0).randint(128, size=(rows, 20, 24, 3), dtype=np.uint8)
    x[::2, ..., 0] += 127
    return x, np.resize(["red", "grey"], rows)


def job(dataset=None, **flags):
    dataset = news() if dataset is None else dataset
    return task.prepare(Settings.of(dataset=dataset, **{"model": BERT} | flags)).job


@pytest.fixture(scope="module")
def top_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("top_layer")
    news().to_csv(folder / "news.csv", index=False)
    flags = QUICK | {"dataset": folder / "news.csv", "train_layers": 1, "prefix": "query: "}
    return rc.train(**flags, workdir=folder / "run"), flags


def test_only_what_learns_is_stored_and_the_run_opens_again(top_layer, final_arrays, command):
    run, flags = top_layer
    assert run.result["test_accuracy"] > 0.9
    parts = {name.split(".")[1] for name in final_arrays(run.workdir) if name.startswith("params")}
    assert parts == {"layer1", "head"}
    origin = json.loads((run.workdir / "config.json").read_text())["data"]["encoding"]["pretrained"]
    assert origin["revision"] == tiny.checkpoint("bert").snapshot.revision
    assert np.mean(rc.load(run.workdir).predict(news()) == news().label) > 0.9
    flags = {name: value for name, value in flags.items() if name != "quiet"}
    said = command("train", **flags, workdir=run.workdir)
    assert "already finished" in said and "'query: ' before each" in said
    assert "0 of 80 texts are cut to 20 tokens" in said


@pytest.mark.slow
def test_frozen_layers_give_the_same_whether_they_run_once_or_in_every_step(top_layer):
    run, flags = top_layer
    whole = task.prepare(Settings.of(**{k: v for k, v in flags.items() if k != "quiet"})).job
    assert fine_tuning.with_frozen_done(whole) is not whole
    histories = run.history, loop.train(whole).progress.history
    losses = [[epoch["train_loss"] for epoch in history] for history in histories]
    assert_allclose(*losses, rtol=2e-3)


def test_a_run_starts_from_the_pretrained_weights_and_then_from_an_earlier_run(top_layer):
    found, earlier = tiny.checkpoint("bert"), top_layer[0]
    expected = flatten(found.params(found.network(2))) | flatten(earlier.variables["params"])
    ready = job(init_from=earlier)
    shapes = jax.eval_shape(ready.model.init, jax.random.key(0), feed.sample(ready))
    for name, array in flatten(ready.start_from(shapes)["params"]).items():
        assert_array_equal(array, expected[name])


def test_the_recipe_warms_up_spares_vectors_from_decay_and_has_a_faster_head():
    ready = job(weight_decay=0.5, epochs=10)
    rates = ready.schedule.learning_rates(np.arange(ready.plan.steps), ready.plan)
    assert rates.argmax() == 1 and rates[-1] < rates[0] and len(rates) == 20
    params = {part: {"kernel": np.ones((2, 2)), "bias": np.ones(2)} for part in ("layer0", "head")}
    chain = dataclasses.replace(ready.optimizer, clip=clips.GLOBAL).chain(0.1, 1.0, 2, None)
    updates = flatten(chain.update(optax.tree.zeros_like(params), chain.init(params), params)[0])
    found = {name: float(update.mean()) for name, update in updates.items()}
    expected = {"head.bias": 0, "head.kernel": -0.5, "layer0.bias": 0, "layer0.kernel": -0.05}
    assert found == pytest.approx(expected)


def test_batches_have_few_lengths_and_every_row_comes_once_whole():
    ready = job(news(200, (1, 18)), batch_size=8, epochs=1)
    batches, train = [batch for batch, _ in feed.stacks(ready, 0)], ready.data.train
    assert 1 < len({batch.x.shape[-1] for batch in batches}) <= 4 < len(set(train.store.lengths))
    rows = np.concatenate([batch.rows.ravel() for batch in batches])
    assert sorted(rows) == list(range(len(train)))
    lengths = np.concatenate([(batch.x >= 0).sum(-1).ravel() for batch in batches])
    assert_array_equal(lengths, train.store.lengths[train.rows[rows]])


def test_the_strong_view_of_a_text_drops_tokens_but_never_the_first():
    ready = job()
    x, keys = ready.data.train.features(slice(None)), jax.random.split(jax.random.key(0), 64)
    strong = np.asarray(ready.model.strong_view(x, keys, False))
    assert_array_equal(strong[:, 0], x[:, 0])
    assert ((strong == x) | (strong == -1)).all()
    assert 0.05 < np.mean(strong[x >= 0] == -1) < 0.2


class TwoViews:
    def init(self, setup):
        return ()

    def objective(self, net, batch, state):
        target = jax.nn.softmax(net.average(batch.view("weak")))
        losses = optax.softmax_cross_entropy(net(batch.view("strong")), target)
        losses += 0.01 * net.features(batch.view("plain")).var(1)
        return 0.1 * losses + rc.phuber_cross_entropy(net(batch.view("weak")), batch.labels, 9), ()

    def end_epoch(self, predict, epoch, state):
        assert predict(features=True).shape[1] == 16
        return state


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"method": TwoViews(), "train_layers": 1, "dtype": "bfloat16"},
        {"method": "coteaching", "train_layers": 1, "ema": 0.5, "validation_fraction": 0.2},
        {"method": "elr", "train_layers": 0, "learning_rate": 0.01, "epochs": 60},
        {"clip": "per_example", "loss": "sce"},
        {"clip": "cl", "mixup": 0.2, "train_layers": 1},
        {"objective": "auc", "loss": "sigmoid", "train_layers": 0},
        {"model": VIT, "method": TwoViews(), "train_layers": 0, "augment": True},
        {"model": VIT, "clip": "l", "train_layers": 1, "image_size": 8},
    ],
)
def test_methods_losses_and_clips_work(flags):
    x, y = pictures() if "model" in flags else (news()[["text"]], news().label)
    run = rc.train((x, y), **QUICK | flags)
    assert np.mean(run.predict(x) == y) > 0.85


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"train_layers": 3}, "has 2 layers"),
        ({"mixup": 0.2}, "cannot blend token ids"),
        ({"augment": True}, "reads text"),
        ({"noise": "instance"}, "reads text"),
        ({"encoder": "auto"}, "omit --encoder"),
        ({"ignore": "text"}, "reads a column of text"),
        ({"model": VIT}, "reads pictures"),
        ({"dataset": pictures()}, "reads a column of text.*arrays of uint8"),
        ({"model": "hf:./absent"}, "no folder ./absent"),
        ({"model": "hf:"}, "must be one of.* hf:NAME"),
    ],
)
def test_what_cannot_work_gets_one_message_before_training(flags, message):
    with pytest.raises(InputError, match=message):
        job(**flags)


def test_a_users_module_called_hf_wins_if_it_has_the_name(tmp_path, monkeypatch):
    (tmp_path / "hf.py").write_text("mine = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "hf", raising=False)
    assert Settings.of(model="hf:mine").user_model.value == 1
    assert Settings.of(model="hf:other").user_model is None
    del sys.modules["hf"]
