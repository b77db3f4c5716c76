"""A setting is declared once, and its flag, its help and its keyword follow."""

import dataclasses
import inspect
import math
import pathlib
import runpy
from typing import Annotated

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robust_clip as rc
from robust_clip._src import fields
from robust_clip._src.errors import InputError
from robust_clip._src.fields import Count, Flag, Part, Text
from robust_clip._src.loss_choices import LOSSES
from robust_clip.cli import command_line
from robust_clip.experiment import crossing, task
from robust_clip.experiment.settings import CHOICES, SETTINGS, Settings


@dataclasses.dataclass(frozen=True)
class Oven:
    fan: Annotated[bool, Flag("Turns the fan on.")] = True


@dataclasses.dataclass(frozen=True)
class Cake:
    name: Annotated[Text, Flag("What to call it.")]
    oven: Oven
    eggs: Annotated[Count, Flag("How many.")] = 2
    sugar: Annotated[Part | None, Flag("Its share.", "sweetness")] = None


def test_a_field_is_a_flag_with_its_check_and_its_help(capsys):
    def read(*arguments):
        return command_line.read(Cake, arguments, "bake", "Bakes.")

    assert read("--name=a", "--nofan", "--sweetness", "0.25") == Cake("a", Oven(False), 2, 0.25)
    with pytest.raises(InputError, match=r"--eggs=0: it must be a whole number of 1 or more\."):
        read("--name=a", "--eggs=0")
    with pytest.raises(InputError, match=r"--name is required\. What to call it\."):
        read()
    with pytest.raises(SystemExit):
        read("--help")
    shown = " ".join(capsys.readouterr().out.split())
    assert "--[no]fan Turns the fan on. --eggs How many. Default: 2. --sweetness Its" in shown


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("positive", ["a:b", " c"], ("a:b", " c")),
        ("positive", "a:b", ("a", "b")),
        ("positive", [0, 1], ("0", "1")),
        ("positive", np.True_, ("True",)),
        ("method.q", "07", 7),
        ("method.q", "1.0", 1.0),
        ("method.q", "False", False),
        ("method.q", "None", "None"),
        ("ignore", ["a:b"], ("a:b",)),
        ("no_label", -1, "-1"),
        ("prefix", "query: ", "query: "),
        ("hidden", 64, (64,)),
        ("hidden", "64:32", (64, 32)),
        ("epochs", np.int64(3), 3),
        ("noise_rate", np.float32(0.4), 0.4),
        ("learning_rate", jnp.float32(0.5), 0.5),
        ("learning_rate", ".5", 0.5),
        ("tau", "inf", math.inf),
        ("tau", 2, 2.0),
        ("dataset", pathlib.Path("a/b.csv"), "a/b.csv"),
        ("encoding", "Latin-1", "iso8859-1"),
    ],
)
def test_a_value_takes_its_declared_type(name, value, expected):
    found = Settings.of(**{name: value}).values[name]
    assert found == expected and type(found) is type(expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epochs", True),
        ("epochs", 2.5),
        ("tau", math.nan),
        ("learning_rate", [0.1, 0.2]),
        ("hidden", []),
        ("label", {"a": 1}),
        ("augment", "perhaps"),
        ("clip", rc.cl_clip),
        ("method.q", object()),
        ("method.q", "nan"),
    ],
)
def test_a_value_of_another_type_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=f"^--{name}=.*: it must be"):
        Settings.of(**{name: value})


@given(st.floats(1e-300, 1e300), st.lists(st.integers(1, 2**31 - 1), min_size=1, max_size=4))
def test_python_the_command_line_and_json_name_the_same_run(rate, hidden):
    asked = Settings.of(learning_rate=rate, hidden=hidden, id=["a", "b"])
    texts = {name: fields.as_text(value) for name, value in asked.given.items()}
    assert (asked.learning_rate, asked.values["hidden"]) == (rate, tuple(hidden))
    assert Settings.of(**texts).to_json() == asked.to_json()
    assert Settings.of(**asked.given_to_json()).to_json() == asked.to_json()


@pytest.mark.parametrize(
    ("call", "typed", "meant"),
    [
        (rc.train, "elr_strenght", "elr_strength"),
        (rc.train, "work_dir", "workdir"),
        (rc.sweep, "tuen", "tune"),
    ],
)
def test_a_misspelt_keyword_is_named(call, typed, meant):
    with pytest.raises(InputError, match=rf"no setting {typed}\. Did you mean {meant}\?"):
        call(**{typed: 1})


def test_editors_and_notebooks_know_every_keyword(root):
    writer = runpy.run_path(str(root / "tests/tools/write_keywords.py"))
    assert writer["PATH"].read_text() == writer["text"](), "Run `make keywords`."
    for call in (rc.train, rc.sweep):
        assert {"tau", "elr_strength", "workdir"} < set(inspect.signature(call).parameters)


def test_a_methods_field_gives_its_flag_the_default_and_takes_its_value():
    def method(**flags):
        return task.prepare(Settings.of(**flags)).job.method

    assert method(method="elr") == rc.methods.ELR()
    assert method(method="elr_plus", elr_strength=7, strong_augment=True) == rc.methods.ELRPlus(
        strength=7, strong=True
    )
    assert "elr (default 3), elr_plus (default 3)" in SETTINGS["elr_strength"].help


@pytest.mark.parametrize("name", ["sce", "nce_rce", "nce_agce", "anl", "logit_clip"])
def test_a_rival_has_the_same_defaults_as_a_flag_and_as_a_function(name):
    logits, labels = jnp.array([[2.0, 0.5, -1.0]]), jnp.array([1])
    loss = LOSSES[name].make(task.prepare(Settings.of(loss=name)).settings.values)
    assert loss(logits, labels) == pytest.approx(getattr(rc.baselines, name)(logits, labels))


def test_a_sweep_crosses_lists_but_not_tuples_and_the_seed_changes_slowest():
    runs = crossing.cross({"hidden": [(4, 4), 8], "first_rows": (9, 3), "seed": "0,1"})
    found = [(run.seed, run.values["hidden"], run.first_rows) for run in runs]
    assert found == [(seed, hidden, (9, 3)) for seed in (0, 1) for hidden in ((4, 4), (8,))]


def test_no_name_is_a_setting_of_two_flags_choices():
    owners = {
        (name, flag)
        for flag, choices in CHOICES.items()
        for choice in choices.values()
        for name in choice.defaults
    }
    assert len(owners) == len(dict(owners))


def test_our_own_methods_are_not_watched_for_changes_as_a_users_code_is():
    assert Settings.of(method=rc.methods.ELR(), loss=lambda z, y: z).code["method"] is None


def test_the_runs_of_a_sweep_do_not_each_inspect_the_declarations(monkeypatch):
    inspected, signature = [], inspect.signature
    monkeypatch.setattr(inspect, "signature", lambda of: inspected.append(of) or signature(of))
    seeds = [Settings.of(seed=seed).to_json()["seed"] for seed in range(3)]
    assert seeds == [0, 1, 2]
    assert inspected == []
