"""The fixtures are the states that each release had after three steps on Z and Y."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import robust_clip as rc

RANDOM = np.random.RandomState(0)
Z, Y = 3 * RANDOM.randn(8, 20).astype(np.float32), RANDOM.randint(20, size=8)
SETUP = rc.methods.Setup(8, 20, 1, 10)
READERS = {"pickle": pickle.loads, "msgpack": serialization.msgpack_restore}


def shapes(tree):
    return jax.tree.map(np.shape, tree)


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_every_releases_states_become_todays(root, version, kind):
    stored = READERS[kind]((root / f"tests/fixtures/states/{version}.{kind}").read_bytes())
    found, fresh = rc.upgrade_state(stored, num_classes=20), rc.auto_cross_entropy(20).init()
    clip, momentum = found["pooled"].values() if kind == "msgpack" else found["pooled"]
    assert shapes(clip) == shapes(fresh) and clip.step == 3
    assert np.any(jax.tree.leaves(momentum)[0]) and found["fixed"] == stored["fixed"]
    assert shapes(rc.upgrade_state(found)) == shapes(found)
    if version == "v1":
        return
    p = special.softmax(Z, 1)[np.arange(8), Y]
    confidence = found["by_class"].class_square[Y] / found["by_class"].class_sum[Y]
    assert_allclose(confidence, np.bincount(Y, p * p)[Y] / np.bincount(Y, p)[Y], rtol=1e-4)
    method = rc.methods.Adaptive()
    assert shapes(found["adaptive"]) == shapes(method.init(SETUP))
    assert_array_equal(method.suspects(found["adaptive"], Y)[1], Z.argmax(1))
    if version == "v3":
        assert shapes(found["consistent"]) == shapes(rc.methods.Consistent().init(SETUP))


def test_a_state_that_does_not_know_its_classes_learns_them_from_the_first_update(root):
    stored = pickle.loads((root / "tests/fixtures/states/v1.pickle").read_bytes())["pooled"][0]

    @jax.jit
    def update(state):
        grad_fn = rc.value_and_factored_grad(lambda z: rc.margin(z, Y), rc.losses.cross_entropy())
        return rc.auto_cl_clip(20).update(grad_fn(Z)[1], state, logits=Z)

    grads, state = update(rc.upgrade_state(stored))
    assert np.isfinite(grads).all() and state.step == 4 and state.class_sum.shape == (20,)


def test_a_state_that_was_kept_for_each_device_keeps_that_axis(root):
    stored = pickle.loads((root / "tests/fixtures/states/v3.pickle").read_bytes())["by_class"]
    found = rc.upgrade_state(jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), stored))
    assert {len(leaf) for leaf in found} == {2}


def test_a_pickled_loss_of_the_last_release_has_todays_rule_or_stays_plain(root):
    default, plain = pickle.loads((root / "tests/fixtures/states/v3_losses.pickle").read_bytes())
    assert vars(default.rule) == vars(rc.TauRule()) and vars(plain.rule) == vars(rc.TauRule.plain())
