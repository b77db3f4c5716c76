"""Weights and rows with no label in the one step, against gradients worked out in NumPy."""

import flax.linen as nn
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import robust_clip as rc
from robust_clip.data.dataset import Split
from robust_clip.data.features.scaling import Scaling
from robust_clip.models.model import Model
from robust_clip.targets import OBJECTIVES
from robust_clip.training import clips, feed, loop, optimizers, schedules
from robust_clip.training.job import Data, Job
from robust_clip.training.mixup import Mixup

RANDOM = np.random.RandomState(0)
X, KERNEL = RANDOM.randn(12, 4).astype(np.float32), RANDOM.randn(4, 3).astype(np.float32)
LABELS, WEIGHTS = np.arange(12) % 3, RANDOM.uniform(0.1, 3, 12)
ONE_HOT = np.eye(3)[LABELS]


class Linear(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, keys=None):
        return nn.Dense(self.outputs, use_bias=False, name="output")(x)


def job_of(labels=LABELS, objective="accuracy", method=None, clip=clips.NONE, **data):
    """One step of plain gradient descent on all the rows, from KERNEL, at a rate of 1."""
    target = OBJECTIVES[objective](int(labels.max()) + 1)
    start = {"params": {"output": {"kernel": KERNEL[:, : target.outputs]}}, "batch_stats": {}}
    return Job(
        Model(Linear(target.outputs)),
        method or rc.methods.Supervised(),
        optimizers.Optimizer(optimizers.sgd, clip),
        Data(Split.whole(X, labels), scaling=Scaling.none(), **data),
        schedules.Schedule(len(X), 1, 1.0, tau=schedules.constant(1e6)),
        target,
        start_from=lambda _: start,
    )


def gradient(job):
    kernel = loop.train(job).state.params["output"]["kernel"]
    return KERNEL[:, : kernel.shape[1]] - kernel


def expected(weights, targets=ONE_HOT, x=X):
    return x.T @ (weights[:, None] * (softmax(x @ KERNEL, 1) - targets)) / weights.sum()


@pytest.mark.parametrize(
    "way", [{}, {"clip": clips.PER_EXAMPLE}, {"method": rc.methods.ELR(strength=0.0)}]
)
def test_the_gradient_is_the_weighted_mean(way):
    assert_allclose(gradient(job_of(weights=WEIGHTS, **way)), expected(WEIGHTS), atol=1e-5)


def test_under_the_balanced_error_a_weight_counts_within_its_class():
    within = WEIGHTS / np.bincount(LABELS, WEIGHTS)[LABELS]
    assert_allclose(gradient(job_of(objective="ber", weights=WEIGHTS)), expected(within), atol=1e-5)


def test_under_auc_a_pair_has_the_product_of_its_weights():
    is_positive = LABELS == 0
    pairs = np.outer(WEIGHTS * is_positive, WEIGHTS * ~is_positive)
    differences = X[:, None] - X
    slopes = -pairs * expit(-differences @ KERNEL[:, 0]) / pairs.sum()
    found = gradient(job_of(1 * is_positive, "auc", weights=WEIGHTS))
    assert_allclose(found[:, 0], np.einsum("ij,ijk->k", slopes, differences), atol=1e-5)


@pytest.mark.parametrize(
    "way", [{}, {"clip": clips.PER_EXAMPLE}, {"method": rc.methods.ELR(strength=0.0)}]
)
def test_a_row_with_no_label_has_no_say(way):
    labelled = np.arange(12) < 8
    job = job_of(np.where(labelled, LABELS, -1), **way)
    assert_allclose(gradient(job), expected(1.0 * labelled), atol=1e-5)
    agrees = (X @ KERNEL).argmax(1) == LABELS
    assert loop.train(job).progress.history[0]["train_accuracy"] == agrees[labelled].mean()


def test_its_soft_label_counts_in_full():
    shares = np.random.RandomState(1).dirichlet(np.ones(3), 12).astype(np.float32)
    job = job_of(np.where(np.arange(12) < 8, LABELS, -1), soft_labels=shares, weights=WEIGHTS)
    assert_allclose(gradient(job), expected(WEIGHTS, shares), atol=1e-5)


def test_under_mixup_each_label_keeps_its_own_weight():
    job = job_of(weights=WEIGHTS, mixup=Mixup(8.0))
    batch = next(feed.stacks(job, 0))[0]
    own, share = batch.rows.ravel()[: len(X)], batch.partner.share.ravel()[0]
    other = np.roll(own, -1)
    rows, x = np.r_[own, other], np.tile((1 - share) * X[own] + share * X[other], (2, 1))
    weights = WEIGHTS[rows] * np.repeat([1 - share, share], len(X))
    assert_allclose(gradient(job), expected(weights, ONE_HOT[rows], x), atol=1e-5)
