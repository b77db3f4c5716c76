"""Each claim of the two papers, beside a loss for which it fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import robust_clip as rc
from robust_clip import losses, theory

CE = losses.cross_entropy()
SYMMETRIC = [losses.sigmoid(), losses.ramp(), losses.unhinged(), lambda z: 1 - jnp.tanh(z)]
OTHERS = [CE, losses.hinge(), losses.squared(), losses.savage(), losses.exponential()]


def huber(tau):
    return rc.huberize(CE, tau)


def phuber(tau):
    return rc.partially_huberize(CE, tau)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (CE, [-np.inf, -np.log(4), 0, np.log(9), np.inf]),
        (losses.exponential(), [-np.inf, -np.log(2), 0, np.log(3), np.inf]),
        (losses.squared(), [-1, -0.6, 0, 0.8, 1]),
        (losses.hinge(), [-1, -1, 0, 1, 1]),
        (losses.ramp(), [-1, -1, 0, 1, 1]),
        (losses.barrier_hinge(), [-50, -50, 0, 50, 50]),
        (losses.sigmoid(), [-np.inf, -np.inf, 0, np.inf, np.inf]),
        (lambda z: jax.nn.sigmoid(-z), [-np.inf, -np.inf, 0, np.inf, np.inf]),
        (losses.unhinged(), [-np.inf, -np.inf, 0, np.inf, np.inf]),
        (phuber(5), [-np.inf, -np.log(4), 0, np.inf, np.inf]),
    ],
)
def test_conditional_risk_minimizers(loss, expected):
    found = theory.conditional_risk_minimizer(loss, [0, 0.2, 0.5, 0.9, 1])
    assert_allclose(found, expected, atol=1e-7)


def test_symmetry():
    assert all(map(theory.is_symmetric, [*SYMMETRIC, phuber(1)]))
    assert not any(map(theory.is_symmetric, [*OTHERS, phuber(1.01), losses.barrier_hinge()]))


def test_lemmas_3_and_6_clipping_keeps_calibration():
    clipped = [huber(0.05), huber(0.7), phuber(0.5), phuber(1.5), phuber(10)]
    assert all(map(theory.is_classification_calibrated, [*clipped, *SYMMETRIC, *OTHERS]))
    assert not any(map(theory.is_classification_calibrated, [lambda z: z**2, lambda z: CE(-z)]))


@pytest.mark.parametrize("depth", [0.2, 1.0, 3.0, 6.0])
def test_a_symmetric_loss_is_calibrated_exactly_when_its_infimum_is_on_the_right(depth):
    def loss(z):
        return depth * z * jnp.exp(-(z**2)) - jnp.tanh(z / 4)

    z = np.linspace(1e-3, 60, 6000)
    assert theory.is_symmetric(loss)
    assert (
        theory.is_classification_calibrated(loss) == (loss(z).min() < loss(-z).min()) == (depth < 2)
    )


def test_auc_consistency():
    assert all(
        map(theory.is_auc_consistent, [*SYMMETRIC, CE, losses.squared(), losses.exponential()])
    )
    # This one is symmetric and calibrated, but rewards one particular gap instead of the order.
    bump = lambda z: -z * jnp.exp(-50 * (z**2 - 1) ** 2)  # noqa: E731
    assert theory.is_classification_calibrated(bump)
    assert not any(map(theory.is_auc_consistent, [losses.hinge(), lambda z: jnp.abs(1 - z), bump]))


def test_implicit_links_follow_appendix_c_as_corrected():
    assert_allclose(theory.implicit_link(huber(0.75), [-3, 3]), [0.0594737, 0.940526], rtol=1e-6)
    z = np.array([-4, 0.3, 4])
    p = special.expit(z)
    expected = [1 / (1 + 4 * (1 - p[0])), p[1], 4 * p[2] / (1 + 4 * p[2])]
    assert_allclose(theory.implicit_link(phuber(4), z), expected)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (huber(0.5), [-np.inf, np.inf]),
        (huber(0.25), [-np.inf, -np.log(3), np.log(3), np.inf]),
        (phuber(2), [-np.inf, np.inf]),
        (phuber(1.9), [-np.inf, np.log(0.9), -np.log(0.9), np.inf]),
        (phuber(1), []),
        (losses.squared(), [-1, 1]),
        (losses.hinge(), []),
    ],
)
def test_where_links_are_invertible(loss, expected):
    assert_allclose(np.ravel(theory.invertible_intervals(loss)), expected, atol=1e-5)


@pytest.mark.parametrize("loss", [huber(0.6), phuber(3), losses.savage(), losses.squared()])
def test_probabilities_are_recovered_from_the_best_scores(loss):
    eta = np.array([0.27, 0.5, 0.72])
    scores = theory.conditional_risk_minimizer(loss, eta)
    assert_allclose(theory.class_probabilities(loss, scores), eta, atol=1e-7)
    assert not np.allclose(special.expit(scores), eta, atol=1e-3)


@pytest.mark.slow
def test_probabilities_are_recovered_for_more_classes(x64):
    eta, loss = np.array([0.62, 0.22, 0.16]), huber(0.75)
    risk = jax.jit(
        jax.value_and_grad(lambda z: eta @ loss(rc.margin(jnp.tile(z, (3, 1)), np.arange(3))))
    )
    logits = optimize.minimize(risk, np.zeros(3), jac=True, tol=1e-10).x
    assert_allclose(theory.class_probabilities(loss, logits[None])[0], eta, atol=1e-6)
    assert not np.allclose(special.softmax(logits), eta, atol=1e-3)
    with pytest.raises(ValueError, match="tau >= 10"):
        theory.class_probabilities(phuber(2), np.zeros((1, 10)))


def test_a_symmetric_loss_cannot_give_probabilities():
    for loss in SYMMETRIC:
        assert_array_equal(*theory.conditional_risk_minimizer(loss, [0.6, 0.9]))
        with pytest.raises(ValueError, match="symmetric"):
            theory.class_probabilities(loss, [1.0])
    for loss in (huber(0.4), phuber(1.5), losses.hinge()):
        with pytest.raises(ValueError, match="not invertible"):
            theory.class_probabilities(loss, [1.0])


@pytest.mark.parametrize(
    ("risk", "excess"), [(rc.auc_risk, theory.auc_excess), (rc.ber_risk, theory.ber_excess)]
)
@pytest.mark.parametrize("loss", SYMMETRIC + OTHERS)
def test_theorem_1_is_exact_and_its_excess_is_constant_only_under_symmetry(x64, risk, excess, loss):
    random, excesses = np.random.RandomState(0), []
    risk = jax.jit(risk, static_argnums=0)
    for _ in range(2):
        pos, neg = random.normal(1, 2, (2, 4))
        # 13 and 9 parts in 20 are the mixtures 0.65 and 0.45, with no sampling error.
        mixed = np.concatenate([*[pos] * 13, *[neg] * 7, *[pos] * 9, *[neg] * 11])
        corrupted = risk(loss, mixed, np.repeat([1, 0], 80))
        clean = risk(loss, np.concatenate([pos, neg]), np.repeat([1, 0], 4))
        excesses.append(excess(loss, pos, neg, 0.65, 0.45))
        assert_allclose(corrupted, 0.2 * clean + excesses[-1], rtol=1e-12)
    assert np.allclose(excesses, 2 * loss(0.0) * (1 - 0.65 + 0.45) / 2) == (loss in SYMMETRIC)


def long_servedio(loss, rate):
    """Over a grid of linear classifiers: the clean risk, the noisy risk and the accuracy."""
    atoms, masses = np.array([[24, 0], [1, 5], [1, -1]]) / 24, np.array([0.25, 0.25, 0.5])
    angles, lengths = np.meshgrid(np.linspace(-np.pi, np.pi, 720), np.geomspace(0.1, 1000, 200))
    m = np.stack([lengths * np.cos(angles), lengths * np.sin(angles)], -1).reshape(-1, 2) @ atoms.T
    clean, flipped = (np.asarray(jax.jit(loss)(sign * m)) @ masses for sign in (1, -1))
    return clean, (1 - rate) * clean + rate * flipped, (m > 0) @ masses


@pytest.mark.parametrize(
    ("loss", "accuracy"), [(CE, 0.5), (huber(0.6), 0.5), (huber(0.27), 0.5), (phuber(2), 1)]
)
def test_proposition_4_huberised_losses_guess_on_the_long_servedio_atoms(x64, loss, accuracy):
    _, noisy, accuracies = long_servedio(loss, 0.2)
    assert accuracies[noisy.argmin()] == accuracy


@pytest.mark.parametrize("rate", [0.1, 0.45])
def test_proposition_7_bounds_the_regret_of_partially_huberised_losses_only(x64, rate):
    def regret(loss):
        clean, noisy, _ = long_servedio(loss, rate)
        return noisy[clean.argmin()] - noisy.min()

    for tau in (2, 10):
        bound = theory.noise_regret_bound(phuber(tau), rate)
        assert_allclose(bound, rate * (np.log(tau) + 1 - 2 * np.log(2)), rtol=1e-6)
        assert regret(phuber(tau)) <= bound < regret(huber(0.5))
    assert regret(phuber(10)) > 0 or rate < 0.2
    assert (
        theory.noise_regret_bound(huber(0.5), rate) == theory.noise_regret_bound(CE, rate) == np.inf
    )
    assert theory.noise_regret_bound(losses.sigmoid(), rate) == 0


def test_proposition_8_a_far_outlier_has_no_gradient_after_partial_huberisation():
    def pull(loss, distance):
        return abs(jax.grad(lambda w: loss(-w * distance))(0.5))

    assert pull(phuber(10), 10.0) > pull(phuber(10), 100.0) > pull(phuber(10), 1e4) == 0
    assert pull(huber(0.5), 1e4) == 5000
