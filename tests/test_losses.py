import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import robust_clip as rc
from robust_clip._src.loss_choices import LOSSES

CE, GCE = rc.losses.cross_entropy(), rc.losses.generalized_cross_entropy()
EVERY_LOSS = {name: getattr(rc.losses, name)() for name in rc.losses.__all__} | {
    "huber": rc.huberize(CE, 0.25),
    "phuber": rc.partially_huberize(GCE, 2.0),
    "probit": rc.Composite(CE.base, rc.links.probit),
    "cauchy": rc.Composite(CE.base, rc.links.cauchy),
    "from_probability": rc.Composite.from_probability(lambda p: -jnp.log(p)),
}


def on_logits(loss, z, y):
    return jax.jit(jax.value_and_grad(lambda z: loss(rc.margin(z, y)).sum()))(z)


@pytest.mark.parametrize(
    ("loss", "values", "slopes"),
    [
        (rc.huberize(CE, 0.25), [3.062335, 0.8123351, 0.04858735], [-0.25, -0.25, -0.0474259]),
        (
            rc.partially_huberize(CE, 2),
            [1.693056, 1.155264, 0.04858735],
            [-9.07916e-5, -0.393224, -0.0474259],
        ),
        (
            rc.partially_huberize(CE, 10),
            [3.302131, 1.313262, 0.04858735],
            [-0.000453958, -0.731059, -0.0474259],
        ),
        (GCE, [1.427269, 0.8588503, 0.04777038], [-0.000911812, -0.29155, -0.04584]),
        (
            rc.partially_huberize(GCE, 2),
            [1.343441, 0.8588503, 0.04777038],
            [-9.07916e-5, -0.29155, -0.04584],
        ),
        (
            rc.partially_huberize(GCE, 10),
            [1.426128, 0.8588503, 0.04777038],
            [-0.000453958, -0.29155, -0.04584],
        ),
    ],
)
def test_reference_values(loss, values, slopes):
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(loss)))(jnp.array([-10.0, -1.0, 3.0]))
    assert_allclose(value, values, rtol=2e-6)
    assert_allclose(slope, slopes, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("unhinged", lambda z: 1 - z),
        ("sigmoid", lambda z: 1 / (1 + np.exp(z))),
        ("linear", lambda z: 1 / (1 + np.exp(z))),
        ("ramp", lambda z: np.clip((1 - z) / 2, 0, 1)),
        ("savage", lambda z: (1 + np.exp(2 * z)) ** -2),
        ("hinge", lambda z: np.maximum(0, 1 - z)),
        ("squared", lambda z: (1 - z) ** 2),
        ("exponential", lambda z: np.exp(-z)),
        ("ce", lambda z: np.logaddexp(0, -z)),
        ("cdpo", lambda z: 0.9 * np.logaddexp(0, -z) + 0.1 * np.logaddexp(0, z)),
        ("rdpo", lambda z: (0.9 * np.logaddexp(0, -z) - 0.1 * np.logaddexp(0, z)) / 0.8),
        ("barrier_hinge", lambda z: np.max([-200 * (50 + z) + 50, 200 * (z - 50), 50 - z], 0)),
    ],
)
def test_each_name_gives_its_formula(x64, name, formula):
    z = np.array([-60, -50.2, -3, -0.5, 0, 0.5, 3, 50.1, 60])
    loss = LOSSES[name].make({key: s.default for key, s in LOSSES[name].settings.items()})
    assert_allclose(loss.of_margin(z), formula(z), rtol=1e-12)


@pytest.mark.parametrize(
    ("link", "probability"),
    [
        (rc.links.logistic, lambda m: 1 / (1 + mpmath.exp(-m))),
        (rc.links.probit, mpmath.ncdf),
        (rc.links.cauchy, lambda m: 0.5 + mpmath.atan(m) / mpmath.pi),
    ],
)
def test_links_keep_their_digits_in_both_tails(link, probability):
    margins = [-1e4, -200, -12, -5.5, -4.5, -1, 0, 2, 8]
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(link)))(jnp.array(margins))
    with mpmath.workdps(60):
        exact = [mpmath.taylor(lambda m: mpmath.log(probability(m)), m, 1) for m in margins]
    assert_allclose(np.stack([values, slopes], 1), np.array(exact, float), rtol=3e-5)


@given(arrays(np.float32, (4, 5), elements=st.floats(-30, 30, width=32)), st.integers(0, 4))
def test_cross_entropy_of_the_margin_is_softmax_cross_entropy(z, label):
    y = np.full(4, label)
    expected = optax.softmax_cross_entropy_with_integer_labels(z, y)
    assert_allclose(CE(rc.margin(z, y)), expected, atol=1e-5)
    assert_allclose(rc.phuber_cross_entropy(z, y, np.inf), expected, atol=1e-5)


@given(arrays(np.float32, (4, 5), elements=st.floats(-30, 30, width=32)), st.floats(0.1, 100))
def test_the_drop_in_is_equation_12(z, tau):
    p = np.exp(z[:, 2].astype(float)) / np.exp(z.astype(float)).sum(1)
    expected = np.where(p <= 1 / tau, np.log(tau) + 1 - tau * p, -np.log(p))
    expected = tau * (1 - p) if tau <= 1 else expected
    assert_allclose(rc.phuber_cross_entropy(z, np.full(4, 2), tau), expected, atol=1e-5)


def test_a_hopeless_example_has_a_bounded_loss_and_no_gradient():
    for z in (jnp.array([0.0, 200.0]), jnp.array([-jnp.inf, 0.0])):
        direct = jax.value_and_grad(rc.phuber_cross_entropy)(z, 0, 10.0)
        for value, gradient in (direct, on_logits(rc.partially_huberize(CE, 10.0), z, 0)):
            assert_allclose(value, 3.302585, rtol=1e-6)
            assert_array_equal(gradient, 0)


def test_cdpo_is_least_at_the_odds_of_no_flip_and_rdpo_is_unbiased():
    assert_allclose(jax.grad(rc.losses.cdpo(0.2))(np.log(4.0)), 0, atol=1e-7)
    m = np.array([-30.0, -1.0, 0.0, 2.0])
    mean = jax.jit(lambda e: (1 - e) * rc.losses.rdpo(e)(m) + e * rc.losses.rdpo(e)(-m))(0.3)
    assert_allclose(mean, np.logaddexp(0, -m), rtol=1e-5)


def test_gce_keeps_its_tail():
    value, gradient = on_logits(GCE, jnp.array([0, 20], jnp.float16), 0)
    assert_allclose(value, 1.428570, rtol=1e-6)
    assert_allclose(gradient.astype(float), [-8.3e-7, 8.3e-7], rtol=0.02)
    assert_allclose(jax.grad(GCE)(-60.0), -np.exp(-42), rtol=1e-4)
    assert_allclose(rc.losses.generalized_cross_entropy(1e-8)(0.0), 0.693147, rtol=1e-6)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    ("z", "value", "gradient"),
    [([0, 0, -np.inf], 0.693147, [-0.5, 0.5, 0]), ([3, -np.inf, -np.inf], 0, [0, 0, 0])],
)
def test_classes_can_be_ruled_out(differentiate, z, value, gradient):
    for loss in (lambda z: CE(rc.margin(z, 0)), lambda z: rc.phuber_cross_entropy(z, 0, 10.0)):
        assert_allclose(loss(jnp.array(z)), value, rtol=1e-6)
        assert_allclose(differentiate(loss)(jnp.array(z)), gradient, atol=1e-7)


@pytest.mark.parametrize("name", EVERY_LOSS)
def test_huge_logits_give_no_nan_and_bad_labels_do(name):
    def check(z):
        both = jax.value_and_grad(lambda z, y: EVERY_LOSS[name](rc.margin(z, y)))
        return jax.vmap(both, (None, 0))(z, jnp.array([0, 1, 2, -1, -100, 3]))

    inputs = [jnp.array([1e4, -1e4, 0], dtype) for dtype in ("float16", "bfloat16", "float32")]
    for values, gradients in jax.jit(lambda zs: [check(z) for z in zs])(inputs):
        assert not np.isnan(np.asarray(gradients[:3], float)).any()
        assert np.isfinite(values[: 1 if name == "exponential" else 3]).all()
        assert np.isnan(values[3:]).all()


def test_ignored_labels_have_no_loss_or_gradient_even_on_padding():
    z, y = jnp.array([[1.0, 2.0], [np.nan, -np.inf], [0.0, 0.0]]), jnp.array([0, -100, -1])
    values = rc.phuber_cross_entropy(z, y, 10.0, ignore_label=-100)
    assert_allclose(values, [1.313262, 0, np.nan], rtol=1e-6)
    gradient = jax.grad(lambda z: rc.phuber_cross_entropy(z, y, 10.0, ignore_label=-100)[:2].sum())(
        z
    )
    assert_array_equal(gradient[1:], 0)


def test_narrow_labels_do_not_wrap_around():
    value = rc.phuber_cross_entropy(jnp.zeros(300), np.uint8(255), np.inf, ignore_label=-1)
    assert_allclose(value, np.log(300), rtol=1e-6)


def test_binary_labels():
    assert_array_equal(rc.binary_margin(jnp.ones(4), jnp.array([1, 0, -1, 2])), [1, -1, -1, np.nan])
    assert_array_equal(rc.binary_margin(jnp.ones(2), jnp.array([True, False])), [1, -1])


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: rc.margin(jnp.zeros((2, 3)), jnp.eye(2, 3, dtype=int)), "argmax"),
        (lambda: rc.margin(jnp.zeros((2, 1)), jnp.zeros(2, int)), "binary_margin"),
        (lambda: rc.margin(jnp.zeros((2, 3)), jnp.zeros(2)), "astype"),
        (lambda: rc.binary_margin(jnp.zeros((2, 1)), jnp.zeros(2)), "Squeeze"),
        (lambda: rc.huberize(GCE, 0.1), "l_clip"),
        (lambda: rc.huberize(rc.losses.ramp(), 0.1), "l_clip"),
        (lambda: rc.huberize(lambda m: 1e-4 * jnp.tanh(-m), 0.1), "l_clip"),
        (lambda: rc.partially_huberize(rc.losses.hinge(), 2), "no link"),
        (
            lambda: rc.partially_huberize(rc.Composite.from_probability(lambda p: 1 - p**2), 1),
            "cl_clip",
        ),
        (lambda: rc.huberize(CE, 0), "positive"),
        (lambda: rc.cl_clip(float("nan")), "positive"),
        (lambda: rc.l_clip("2"), "one number"),
        (lambda: rc.losses.generalized_cross_entropy(1.5), "between"),
        (lambda: rc.losses.barrier_hinge(slope=1), "above 1"),
        (lambda: rc.losses.cdpo(-0.1), "below 0.5"),
        (lambda: rc.losses.rdpo(0.5), "below 0.5"),
    ],
)
def test_misuse_names_the_remedy(call, remedy):
    with pytest.raises((ValueError, TypeError), match=remedy):
        call()


def test_huberising_the_squared_loss_gives_the_huber_loss():
    m = jnp.linspace(-5, 7, 25)
    for squared in (rc.losses.squared(), lambda m: (1 - m) ** 2):
        assert_allclose(
            rc.huberize(squared, 3.0)(m), 2 * optax.huber_loss(m - 1, delta=1.5), atol=1e-5
        )


def test_a_loss_clipped_everywhere_is_anchored_at_zero():
    for unhinged in (rc.losses.unhinged(), lambda m: 1 - m):
        assert_allclose(rc.huberize(unhinged, 0.5)(jnp.array([-2.0, 0.0, 4.0])), [2, 1, -1])


@pytest.mark.parametrize(
    ("transform", "built_in", "own"),
    [
        (rc.huberize, CE, lambda m: jnp.log1p(jnp.exp(-m))),
        (rc.huberize, rc.losses.hinge(), lambda m: jnp.maximum(0, 1 - m)),
        (rc.huberize, rc.losses.exponential(), lambda m: jnp.exp(-m)),
        (rc.partially_huberize, CE, rc.Composite.from_probability(lambda p: -jnp.log(p))),
        (rc.partially_huberize, GCE, rc.Composite(lambda lp: (1 - jnp.exp(0.7 * lp)) / 0.7)),
    ],
)
def test_a_searched_knee_matches_the_closed_form_with_tau_traced(transform, built_in, own):
    m = jnp.linspace(-20, 6, 27)
    both = jax.jit(lambda tau: (transform(built_in, tau)(m), transform(own, tau)(m)))
    for tau in (0.3, 0.9, 2.0, 50.0, np.inf):
        assert_allclose(*both(tau), rtol=1e-5, atol=1e-5)


def test_the_gradient_in_tau_is_that_of_equation_11():
    slope = jax.grad(lambda tau: rc.partially_huberize(CE, tau)(-3.0))(4.0)
    assert_allclose(slope, 1 / 4 - 1 / (1 + np.exp(3)), rtol=1e-5)


def test_importing_is_light_and_changes_no_setting(python):
    script = (
        "import sys, jax; before = dict(jax.config.values); import robust_clip\n"
        "heavy = {'flax', 'tensorflow_datasets', 'absl.flags', 'pandas', 'sklearn', 'orbax'}\n"
        "print(heavy & set(sys.modules), [k for k in before if jax.config.values[k] != before[k]])"
    )
    assert python.run("-c", script).strip() == "set() []"
