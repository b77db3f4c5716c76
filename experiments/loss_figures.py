"""Figures 1 and 3 to 9 of Menon et al., and the loss figures of Charoenphakdee et al.

Every curve is computed by the library. The CSV holds one point in twenty of each.

Where the prose of Menon et al. departs from their equations, the library follows the equations.

- Section 5: a large tau gives the base loss and tau = 1 the linear one. The text has them swapped.
- Section 4.3: the slope is -1 / max(p, 1 / tau), so the cap is tau.
- Eq. 4 and 5 need the constant that makes them continuous.
- After Lemma 2: the Huber loss needs the slope capped on both sides.
- Appendix C: links fail to be invertible when tau is too small. The Huberised link's outer pieces
  are sigmoid(z) / (tau + sigmoid(z)) and tau / (tau + sigmoid(-z)).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from script import Experiment, ScriptFlags

import robust_clip as rc
from robust_clip.cli import runtime
from robust_clip.reports import pages


class View(NamedTuple):
    """One way to look at a loss."""

    x_label: str
    y_label: str
    x: np.ndarray
    compute: Callable[[Any, np.ndarray], Any]
    y_limits: tuple[float, float] | None = None


def finite_minimizer(loss: Any, eta: np.ndarray) -> np.ndarray:
    return np.clip(rc.theory.conditional_risk_minimizer(loss, eta), -99, 99)  # Off the plot.


MARGINS, SHARES = np.linspace(-5, 5, 201), np.linspace(0.005, 0.995, 199)
VALUE = View("Margin", "Loss", MARGINS, lambda loss, z: loss(z))
SLOPE = View("Margin", "Derivative", MARGINS, lambda loss, z: jax.vmap(jax.grad(loss))(z))
BASE = View(
    "Probability of the label", "Base loss", SHARES, lambda f, p: f.base(jnp.log(p)), (0, 4)
)
LINK = View("Score", "Implicit link", MARGINS, rc.theory.implicit_link)
MINIMIZER = View("P(y = 1 | x)", "Risk minimiser", SHARES, finite_minimizer, (-6, 6))
SUM = View("Margin", "l(z) + l(-z)", MARGINS, lambda loss, z: loss(z) + loss(-z), (0, 12))


def figures() -> dict[str, tuple[str, dict[str, Any], list[View]]]:
    ce, losses = rc.losses.cross_entropy(), rc.losses
    huber, phuber = (functools.partial(f, ce) for f in (rc.huberize, rc.partially_huberize))
    logistic = {"logistic": ce}
    hubers = logistic | {f"tau = {tau}": huber(tau) for tau in (0.75, 0.5, 0.25, 0.1)}
    phubers = logistic | {f"tau = {tau}": phuber(tau) for tau in (10, 4, 2, 1.5, 1)}
    both = logistic | {
        "Huberised, tau = 0.5": huber(0.5),
        "partially Huberised, tau = 2": phuber(2),
    }
    gce = {f"alpha = {a}": losses.generalized_cross_entropy(a) for a in (0, 0.25, 0.5, 0.7, 1)}
    names = ("unhinged", "sigmoid", "ramp", "hinge", "squared", "savage")
    poster = logistic | {name: getattr(losses, name)() for name in names}
    barrier = {
        f"s = {s}, w = {w}": losses.barrier_hinge(s, w) for s, w in ((10, 1), (3, 2), (200, 3))
    }
    return {
        "figure1": ("Huberised and partially Huberised logistic losses", both, [VALUE]),
        "figure1_base": ("The base loss", logistic | {"tau = 2": phuber(2)}, [BASE]),
        "figure3": ("Risk minimiser of the Huberised logistic loss", hubers, [MINIMIZER]),
        "figure4": ("Risk minimiser of the partially Huberised loss", phubers, [MINIMIZER]),
        "figure5": ("The Huberised logistic loss", hubers, [VALUE, SLOPE]),
        "figure6": ("Implicit link of the Huberised logistic loss", hubers, [LINK]),
        "figure7": ("The partially Huberised logistic loss", phubers, [BASE, VALUE]),
        "figure8": ("Generalised cross-entropy", gce, [BASE, VALUE]),
        "figure9": ("Implicit link of the partially Huberised loss", phubers, [LINK]),
        "poster_losses": (
            "Symmetric losses have a flat sum",
            poster,
            [VALUE._replace(y_limits=(-2, 5)), SUM],
        ),
        "poster_barrier": (
            "The barrier hinge loss",
            barrier,
            [VALUE._replace(y_limits=(0, 12)), SUM],
        ),
    }


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, ScriptFlags, arguments)
    rows = []
    for name, (title, curves, views) in figures().items():
        with pages.style():
            figure = Figure(figsize=(1.5 + 4 * len(views), 3.9))
            figure.suptitle(title)
            for axes, view in zip(
                figure.subplots(1, len(views), squeeze=False)[0], views, strict=True
            ):
                for label, loss in list(curves.items())[: 1 if experiment.quick else None]:
                    y = np.asarray(view.compute(loss, view.x), float)
                    axes.plot(view.x, y, label=label if view is views[0] else None)
                    curve = {"figure": name, "quantity": view.y_label, "curve": label}
                    rows += [
                        curve | {"x": a, "y": b} for a, b in zip(view.x[::20], y[::20], strict=True)
                    ]
                axes.set(xlabel=view.x_label, ylabel=view.y_label, ylim=view.y_limits)
            figure.legend(loc="outside lower center", ncols=2 if name == "figure1" else 4)
            experiment.save_figure(name, figure)
    experiment.save_table("loss_figures", rows)


if __name__ == "__main__":
    runtime.run(main)
