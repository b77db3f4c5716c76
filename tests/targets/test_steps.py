"""Steps on tags, words and pairs by the real loop, against the same steps worked out by hand."""

import dataclasses

import flax.linen as nn
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import robust_clip as rc
from robust_clip.data.dataset import Split
from robust_clip.data.features.scaling import Scaling
from robust_clip.models.model import Model
from robust_clip.targets import Preference, Tags, Tokens
from robust_clip.training import clips, loop, optimizers, schedules
from robust_clip.training.job import Data, Job


class Linear(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, keys=None):
        return nn.Dense(self.outputs, use_bias=False, name="output")(x)


RANDOM = np.random.RandomState(0)
X, KERNEL = RANDOM.randn(30, 4).astype(np.float32), RANDOM.randn(4, 3).astype(np.float32)
TRUE_TAGS = (X @ RANDOM.randn(4, 3) > 0).astype(np.int32)
KNOWN = (RANDOM.rand(30, 3) < 0.7) | (np.arange(3) == 0)
TAGS = np.where(KNOWN, TRUE_TAGS, -1)
RATE, TAU = 0.5, 2.0


def job_of(target, x, labels, clip, tau=TAU, epochs=1, **data):
    """Plain gradient descent on all the rows at once, from KERNEL."""
    split = Split.whole(x, labels)
    start = {"params": {"output": {"kernel": KERNEL[:, : target.outputs]}}, "batch_stats": {}}
    return Job(
        Model(Linear(target.outputs)),
        rc.methods.Supervised(),
        optimizers.Optimizer(optimizers.sgd, clip),
        Data(split, scaling=Scaling.none(), test=split, **data),
        schedules.Schedule(len(x), epochs, RATE, tau=schedules.constant(tau)),
        target,
        start_from=lambda _: start,
        example_history=True,
    )


def kernel_of(trained):
    return trained.state.params["output"]["kernel"]


def clipped_pull(margins):
    """Minus the slope of cross-entropy under eq. 9."""
    p = special.expit(margins)
    return (1 - p) * np.minimum(1, TAU * p)


def test_a_step_on_tags_clips_each_tag_and_passes_over_the_unknown_ones():
    trained = loop.train(job_of(Tags(3), X, TAGS, clips.CL))
    signs = 2 * TAGS - 1
    margins = signs * (X @ KERNEL)
    expected = KERNEL + RATE * X.T @ (KNOWN * signs * clipped_pull(margins)) / KNOWN.sum()
    assert_allclose(kernel_of(trained), expected, atol=1e-6)

    (record,), is_clipped = trained.progress.history, special.expit(margins) < 1 / TAU
    assert 0.2 < is_clipped[KNOWN].mean() < 0.8
    assert_allclose(record["clipped_fraction"], is_clipped[KNOWN].mean(), rtol=1e-5)
    assert_allclose(record["train_loss"], -special.log_expit(margins[KNOWN]).mean(), rtol=1e-5)
    assert_allclose(record["train_accuracy"], (margins > 0).mean(1, where=KNOWN).mean(), rtol=1e-5)
    history = [np.ones(30), margins.mean(1, where=KNOWN), is_clipped.mean(1, where=KNOWN)]
    assert_allclose(trained.state.examples.T, history, atol=1e-5)

    after = (signs * (X @ expected))[KNOWN]
    assert_allclose(record["test_accuracy"], np.mean(after > 0))
    assert_allclose(record["test_log_loss"], -special.log_expit(after).mean(), rtol=1e-5)
    assert_array_equal(trained.test_predictions, X @ expected > 0)


def test_a_step_on_soft_tags_is_the_expected_step():
    share = np.random.RandomState(1).rand(30, 3).astype(np.float32)
    soft = np.stack([1 - share, share], -1)
    trained = loop.train(job_of(Tags(3), X, TAGS, clips.CL, soft_labels=soft))
    pull = share * clipped_pull(X @ KERNEL) - (1 - share) * clipped_pull(-X @ KERNEL)
    expected = KERNEL + RATE * X.T @ (KNOWN * pull) / KNOWN.sum()
    assert_allclose(kernel_of(trained), expected, atol=1e-6)


def test_the_per_example_clip_bounds_the_gradient_of_all_an_examples_tags():
    trained = loop.train(job_of(Tags(3), X, TAGS, clips.PER_EXAMPLE))
    grads = X[:, :, None] * (KNOWN * (special.expit(X @ KERNEL) - TAGS))[:, None]
    norms = np.linalg.norm(grads, axis=(1, 2), keepdims=True)
    assert 0.2 < np.mean(norms > TAU) < 0.8
    expected = KERNEL - RATE * (grads * np.minimum(1, TAU / norms)).mean(0)
    assert_allclose(kernel_of(trained), expected, atol=1e-6)


@pytest.mark.parametrize("rule", ["plain", "budget"])
def test_the_automatic_clip_judges_each_value_of_each_tag_as_a_class(rule):
    trained = loop.train(job_of(Tags(3), X, TAGS, clips.RULES[rule]))
    p = special.expit((2 * TAGS - 1) * (X @ KERNEL))
    sums = [p[TAGS[:, tag] == value, tag].sum() for tag in range(3) for value in (0, 1)]
    found = trained.state.optimizer["clip"].class_sum
    assert_allclose(found, np.array(sums) / KNOWN.sum(), rtol=1e-5)


def test_tags_are_learnt_calibrated_and_predicted():
    job = job_of(Tags(3), X, TAGS, clips.CL, tau=10, epochs=60, calibrate=True)
    job = dataclasses.replace(job, data=dataclasses.replace(job.data, validation=job.data.test))
    trained = loop.train(job)
    best = loop.best_epoch_metrics(trained.progress.history, job.target.metric)
    assert best["selected_test_accuracy"] > 0.9 and best["selected_logit_scale"] > 1
    probabilities = job.target.probabilities(trained.classifier.logits(job.data.test))
    assert_allclose(probabilities[..., 1], special.expit(X @ kernel_of(trained)), atol=1e-5)


WORDS = np.where(RANDOM.rand(6, 5) < 0.8, RANDOM.randint(3, size=(6, 5)), -1)


def test_a_step_on_words_is_a_step_on_the_labelled_ones_as_examples():
    target, known = Tokens.of(["O", "B-A", "I-A"]), WORDS.ravel() >= 0
    trained = loop.train(job_of(target, X.reshape(6, 5, 4), WORDS, clips.CL))
    x, y = X[known], np.eye(3)[WORDS.ravel()[known]]
    p = special.softmax(x @ KERNEL, 1)
    weights = np.minimum(1, TAU * (p * y).sum(1, keepdims=True))
    expected = KERNEL + RATE * x.T @ (weights * (y - p)) / len(x)
    assert_allclose(kernel_of(trained), expected, atol=1e-6)
    assert_array_equal(trained.test_predictions, (x @ expected).argmax(1))


def test_with_the_truth_known_only_the_wrong_tags_of_a_row_are_left_out():
    wrong = KNOWN & (np.random.RandomState(2).rand(30, 3) < 0.3)
    trained = loop.train(job_of(Tags(3), X, TAGS, clips.NONE, corrupted=wrong, intact_only=True))
    counted = KNOWN & ~wrong
    expected = KERNEL + RATE * X.T @ (counted * (TAGS - special.expit(X @ KERNEL))) / counted.sum()
    assert_allclose(kernel_of(trained), expected, atol=1e-6)


def test_a_method_sees_each_tag_as_a_row_and_adaptive_judges_it_within_its_own_class():
    job = job_of(Tags(3), X, TAGS, clips.NONE)
    trained = loop.train(dataclasses.replace(job, method=rc.methods.Adaptive(probe_share=0)))
    p = special.expit((2 * TAGS - 1) * (X @ KERNEL))
    sums = [p[TAGS[:, tag] == value, tag].sum() for tag in range(3) for value in (0, 1)]
    assert_allclose(trained.state.method.clip.class_sum, sums, rtol=1e-5)
    beliefs = np.reshape(trained.state.method.beliefs, (30, 3, 2))
    assert_allclose(beliefs[..., 1], KNOWN * special.expit(X @ KERNEL), atol=1e-6)


@pytest.mark.parametrize("method", [rc.methods.Supervised(), rc.methods.Adaptive()])
def test_turning_a_pair_round_with_its_label_changes_nothing(method):
    """Otherwise simulated noise, which flips labels, would show the clip which pairs it flipped."""
    pairs, flipped = X.reshape(15, 2, 4), np.arange(15) % 3 == 0
    clip = clips.RULES["plain"] if method == rc.methods.Supervised() else clips.NONE
    turned = np.where(flipped[:, None, None], pairs[:, ::-1], pairs)
    jobs = (
        job_of(Preference(2), x, labels, clip, epochs=20)
        for x, labels in ((pairs, flipped), (turned, np.zeros(15)))
    )
    first, second = (loop.train(dataclasses.replace(job, method=method)) for job in jobs)
    assert_allclose(kernel_of(first), kernel_of(second), atol=1e-5)


def test_a_preferences_margin_is_the_difference_of_two_rewards():
    pairs = X.reshape(15, 2, 4)
    trained = loop.train(job_of(Preference(2), pairs, np.zeros(15), clips.CL))
    gaps, kernel = pairs[:, 0] - pairs[:, 1], KERNEL[:, :1]
    expected = kernel + RATE * gaps.T @ clipped_pull(gaps @ kernel) / 15
    assert_allclose(kernel_of(trained), expected, atol=1e-6)
    assert_array_equal(trained.test_predictions, (gaps @ expected)[:, 0] < 0)
