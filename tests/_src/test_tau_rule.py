"""The automatic tau by class, as a clip and as a loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import robust_clip as rc

CE, AUTO = rc.losses.cross_entropy(), rc.auto_cross_entropy(4)
Z = (6 * np.random.RandomState(0).randn(30, 2, 8, 4)).astype(np.float32)
Y = np.random.RandomState(1).randint(4, size=(30, 2, 8))


@jax.jit
def by_loss(z, y, state, weights=None):
    def total(z):
        losses, following = AUTO.apply(z, y, state, weights=weights)
        return losses.sum(), following

    return jax.grad(total, has_aux=True)(z)


@jax.jit
def by_clip(z, y, state, weights=None):
    grad_fn = rc.value_and_factored_grad(lambda z: rc.margin(z, y), CE, labels=y, weights=weights)
    return rc.auto_cl_clip(4).update(grad_fn(z)[1], state)


def test_both_forms_weigh_each_label_as_the_documented_rule_says():
    state, clip_state, sums = AUTO.init(), rc.auto_cl_clip(4).init(None), np.zeros((2, 4))
    plain, mean = rc.auto_cross_entropy(4, rule=rc.TauRule.plain()), 0
    by_plain = jax.jit(jax.grad(lambda z, y, state: plain.apply(z, y, state)[0].sum()))
    for step, (z, y) in enumerate(zip(Z, Y, strict=True)):
        plain_grads = by_plain(z, y, state)
        grads, state = by_loss(z, y, state)
        clipped, clip_state = by_clip(z, y, clip_state)
        softmax, hot = special.softmax(z.astype(float), -1), np.eye(4)[y]
        p, kept = (softmax * hot).sum(-1), step / (step + 10)
        sums = kept * sums + [np.bincount(y.ravel(), p.ravel() ** n, 4) for n in (1, 2)]
        mean = kept * mean + (1 - kept) * p.mean()
        r = p * sums[0, y] / sums[1, y]
        power = 2 * (1 - (max(mean - 0.25, 0) / 0.75) ** 2)
        weight = np.minimum(r**power + 0.03 * 1e-6 / (1e-6 + r), 1)
        assert_allclose(grads, weight[..., None] * (softmax - hot), atol=2e-5)
        assert_allclose(16 * clipped, grads, atol=2e-5)
        assert_allclose(plain_grads, np.minimum(r, 1)[..., None] * (softmax - hot), atol=2e-5)
    assert 0.3 < state.clipped == pytest.approx(clip_state.clipped)


def test_a_step_of_the_plain_rule_is_one_of_the_papers_bounded_loss():
    z, y = Z[0, 0], np.zeros(8, int)
    plain = rc.auto_cross_entropy(4, rule=rc.TauRule.plain())

    def total(z):
        losses, state = plain.apply(z, y, plain.init())
        return losses.sum(), state.tau

    grads, tau = jax.jit(jax.grad(total, has_aux=True))(z)
    expected = jax.jit(jax.grad(lambda z: rc.phuber_cross_entropy(z, y, tau).sum()))(z)
    assert_allclose(grads, expected, atol=1e-5)


def test_a_class_that_the_model_has_lost_keeps_its_pull():
    y, state = np.arange(40) % 4, AUTO.init()
    z = 4.0 * np.eye(4)[np.where(np.arange(40) % 5 < 2, (y + 1) % 3, y)] - 30.0 * np.eye(4)[3]
    z[y == 3] = [0, 0, 0, -12]
    for _ in range(200):
        grads, state = by_loss(z, y, state)
    pull = -grads[np.arange(40), y]
    assert pull[y == 3].min() > 0.8 and pull[(y < 3) & (z.argmax(1) != y)].max() < 0.05


def test_padding_leaves_no_trace_and_hard_labels_may_be_written_as_soft_ones():
    z, y = Z[0, 0], Y[0, 0]
    grads, state = by_loss(z, y, AUTO.init())
    padded = np.vstack([z, np.full(4, np.nan)]), np.append(y, -100), AUTO.init(), np.arange(9) < 8
    for found, kept in (by_loss(*padded), by_loss(z, np.eye(4)[y], AUTO.init())):
        assert_allclose(found[:8], grads, atol=1e-6)
        assert not found[8:].any()
        assert_allclose(np.hstack(kept), np.hstack(state), rtol=1e-5)


def test_soft_labels_have_optaxs_value_and_unclipped_its_gradient():
    z, targets = Z[0] / 60, np.random.RandomState(2).dirichlet(np.ones(4), (2, 8))
    assert_allclose(
        AUTO.apply(z, targets, AUTO.init())[0], optax.softmax_cross_entropy(z, targets), rtol=1e-5
    )
    loose = AUTO.init()._replace(step=jnp.int32(10**6), recent=jnp.float32(1))
    assert_allclose(by_loss(z, targets, loose)[0], special.softmax(z, -1) - targets, atol=1e-5)


@pytest.mark.parametrize("form", [by_loss, by_clip])
def test_a_bad_label_shows_in_the_gradient_and_does_not_freeze_tau(form):
    state = sound = AUTO.init()
    bad = np.arange(8) == 0
    for z, y in zip(Z[:, 0], Y[:, 0], strict=True):
        grads, state = form(z, np.where(bad, -100, y), state)
        sound = form(z, y, sound, ~bad)[1]
        assert np.isnan(grads).any()
    assert_allclose([state.tau, state.recent], [sound.tau, sound.recent], rtol=1e-4)


def test_a_bad_label_that_the_caller_masks_afterwards_does_no_harm():
    y = np.array([-100, 1])
    grads = jax.grad(lambda z: jnp.where(y >= 0, AUTO.apply(z, y, AUTO.init())[0], 0).sum())(
        Z[0, 0, :2]
    )
    assert np.isfinite(grads).all() and not grads[0].any()


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.1, 30.0, 1e4]))
def test_no_gradient_is_ever_larger_than_cross_entropys(seed, spread):
    random, state = np.random.RandomState(seed), AUTO.init()
    for _ in range(3):
        z, y = spread * random.randn(2, 8, 4).astype(np.float32), random.randint(4, size=(2, 8))
        grads, state = by_loss(z, y, state)
        assert (np.abs(grads) <= np.abs(special.softmax(z, -1) - np.eye(4)[y]) + 1e-3).all()
        assert np.isfinite(np.hstack(state)).all()


@pytest.mark.slow
def test_devices_keep_the_state_of_the_whole_batch():
    split = jax.vmap(lambda z, y: AUTO.apply(z, y, AUTO.init(), axis_name="d")[1], axis_name="d")
    for each, whole in zip(split(Z[0], Y[0]), AUTO.apply(Z[0], Y[0], AUTO.init())[1], strict=True):
        assert_allclose(each[1], whole, rtol=1e-5)


def test_without_labels_the_state_is_the_seven_numbers_that_users_have_stored():
    state = rc.auto_cl_clip(4).init(None)
    assert type(state) is rc.AutoClipState and len(jax.tree.leaves(state)) == 7
    with pytest.raises(ValueError, match="labels="):
        grads = rc.value_and_factored_grad(lambda m: m, CE)(jnp.ones(2))[1]
        rc.auto_cl_clip(4).update(grads, AUTO.init())


def fit_mlp(loss, state, x, y, outputs, steps=1500):
    """The outputs of a small network after training with `loss(logits, labels, state)`."""
    keys, tx = jax.random.split(jax.random.key(0), 3), optax.adam(3e-3)
    shapes = (x.shape[-1], 128), (128, outputs)
    params = [jax.random.normal(k, s) / s[0] ** 0.5 for k, s in zip(keys, shapes, strict=False)]

    def net(params, x):
        return jax.nn.relu(x @ params[0]) @ params[1]

    def step(carry, rows):
        params, moments, state = carry

        def mean(params):
            losses, following = loss(net(params, jnp.asarray(x)[rows]), jnp.asarray(y)[rows], state)
            return losses.mean(), following

        grads, state = jax.grad(mean, has_aux=True)(params)
        updates, moments = tx.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, state), None

    rows = jax.random.randint(keys[2], (steps, 64), 0, len(x))
    params = jax.lax.scan(step, (params, tx.init(params), state), rows)[0][0]
    return lambda x: np.asarray(net(params, x))


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0, 0.4])
def test_no_sigmoid_head_dies_and_missing_positives_are_recovered(missing):
    random, truth = np.random.RandomState(0), np.arange(4000) % 26
    x = (random.randn(26, 20)[truth] + 0.5 * random.randn(4000, 20)).astype(np.float32)
    tags = np.eye(26)[truth] * (random.rand(4000, 1) >= missing)
    auto = rc.auto_sigmoid_cross_entropy(26)
    recalls = [
        np.bincount(
            truth[2000:],
            fit_mlp(loss, auto.init(), x[:2000], tags[:2000], 26)(x[2000:])[
                np.arange(2000), truth[2000:]
            ]
            > 0,
        )
        / 77
        for loss in (auto.apply, lambda z, y, s: (optax.sigmoid_binary_cross_entropy(z, y), s))
    ]
    assert recalls[0].min() > 0.3 and recalls[0].mean() > recalls[1].mean() + (
        0.05 if missing else -0.01
    )


@pytest.mark.slow
def test_flipped_preferences_are_resisted():
    random = np.random.RandomState(0)
    pairs = random.randn(4000, 2, 20).astype(np.float32)
    better = (pairs[:, 0] - pairs[:, 1]) @ random.randn(20) > 0
    shown = np.where((better ^ (random.rand(4000) < 0.3))[:, None, None], pairs, pairs[:, ::-1])
    auto, scores = rc.auto_sigmoid_cross_entropy(), []
    for loss in (auto.apply, lambda z, y, s: (optax.sigmoid_binary_cross_entropy(z, y), s)):

        def on_pairs(rewards, y, state, loss=loss):
            return loss(rewards[:, 0, 0] - rewards[:, 1, 0], y, state)

        rewards = fit_mlp(on_pairs, auto.init(), shown[:2000], np.ones(2000), 1)(pairs[2000:])
        scores.append(np.mean((rewards[:, 0, 0] > rewards[:, 1, 0]) == better[2000:]))
    assert scores[0] > scores[1] + 0.05
