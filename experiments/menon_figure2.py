"""Figure 2 of Menon et al., with the Long-Servedio atoms of Figure 10.

Both parts are about a loss's minimiser over one or two weights, not about training, so they use
the library's losses with BFGS or a grid.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import optimize
from script import Experiment, ScriptFlags

import robust_clip as rc
from robust_clip._src.numerics import double_precision
from robust_clip.cli import runtime
from robust_clip.reports import pages
from robust_clip.runs import formats

Loss = Callable[[jax.Array], jax.Array]
CE = rc.losses.cross_entropy()
GAMMA = 1 / 24
ATOMS = np.array([[1, 0], [GAMMA, 5 * GAMMA], [GAMMA, -GAMMA]])
MASSES = np.array([0.25, 0.25, 0.5])
# The printed Huber tau of 1 clips nothing. Mizrahi et al. put both knees at margin 1 instead.
SETTINGS = {"printed": (1.0, 2.0), "corrected": (1 / (1 + math.e), 1 + 1 / math.e)}
CLAIMS = {"Logistic": "suffers", "Huberised": "suffers", "PHuber": "often near perfect"}


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, ScriptFlags, arguments)
    with double_precision(), pages.style():
        figure_2a(experiment)
        figure_2b(experiment)
        experiment.save_figure("figure10", draw_atoms())


def three_losses(huber_tau: float, phuber_tau: float) -> dict[str, Loss]:
    phuber = rc.partially_huberize(CE, phuber_tau)
    return {"Logistic": CE, "Huberised": rc.huberize(CE, huber_tau), "PHuber": phuber}


def long_servedio(size: int, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Appendix E.1. The paper gives no deviation; 0.01 is that of Mizrahi et al."""
    centres = ATOMS[random.choice(3, size, p=MASSES)] * random.choice([-1, 1], (size, 1))
    x = centres + 0.01 * random.standard_normal((size, 2))
    return x, (x[:, 0] >= 0).astype(int)


def accuracies(loss: Loss, rate: float, trials: int) -> list[float]:
    risk = jax.jit(jax.value_and_grad(lambda w, x, y: loss(rc.binary_margin(x @ w, y)).mean()))
    results = []
    for trial in range(trials):
        random = np.random.RandomState(trial)
        (x, y), (x_test, y_test) = long_servedio(1000, random), long_servedio(500, random)
        data = jax.device_put((x, rc.noise.symmetric(y, 2, rate, trial)))
        fit = optimize.minimize(
            lambda w, *data: jax.device_get(risk(w, *data)), np.zeros(2), data, "BFGS", jac=True
        )
        results.append(float(np.mean((x_test @ fit.x > 0) == y_test)))
    return results


def figure_2a(experiment: Experiment[ScriptFlags]) -> None:
    figure, rows = Figure(figsize=(9, 5.6)), []
    for line, rate in zip(figure.subplots(2, 2, sharey=True), (0.45, 0.2), strict=True):
        for axes, (setting, taus) in zip(line, SETTINGS.items(), strict=True):
            path, trials = (
                experiment.workdir / f"figure2a/{setting}_{rate}.json",
                2 if experiment.quick else 500,
            )
            results: Any = formats.read_json(path)
            if results is None:
                results = {k: accuracies(f, rate, trials) for k, f in three_losses(*taus).items()}
                formats.write_json(path, results)
            for name, tau in zip(CLAIMS, (None, *taus), strict=True):
                values = 100 * np.array(results[name])
                rows.append(
                    {"noise_rate": rate, "setting": setting, "loss": name, "tau": tau}
                    | {"trials": len(values), "mean": values.mean(), "median": np.median(values)}
                    | {"share_above_95": np.mean(values > 95)}
                    | {"paper": CLAIMS[name] if rate == 0.45 else None}
                )
            labels = ["Logistic", f"Huberised\ntau = {taus[0]:.3g}", f"PHuber\ntau = {taus[1]:.4g}"]
            boxes = [100 * np.array(results[name]) for name in CLAIMS]
            axes.boxplot(boxes, tick_labels=labels, showmeans=True, flierprops={"markersize": 2})
            axes.set(title=f"rho = {rate}, {setting} tau", ylabel="Clean accuracy (%)")
    figure.suptitle("Figure 2a: Long-Servedio data (triangles are means)")
    experiment.save_table("figure2a", rows)
    experiment.save_figure("figure2a", figure)


def figure_2b(experiment: Experiment[ScriptFlags]) -> None:
    """Appendix E.2. Only y x matters, so both classes are folded into one."""
    random = np.random.RandomState(0)
    inliers = np.tile(random.normal(1, 1, 5000), 2)
    everything = np.concatenate([inliers, np.tile(random.normal(-200, 1, 25), 2)])
    thetas = np.linspace(-2, 12, 29 if experiment.quick else 1401)
    figure, rows = Figure(figsize=(7, 4.2)), []
    axes = figure.subplots()
    for index, (name, loss) in enumerate(three_losses(0.5, 2.0).items()):
        row: dict[str, Any] = {"loss": name}
        for key, x, look in (
            ("without_outliers", inliers, "-"),
            ("with_outliers", everything, "--"),
        ):
            risks = np.asarray(jax.lax.map(lambda t, x=x, f=loss: f(t * x).mean(), thetas))
            row[key] = thetas[risks.argmin()]
            axes.plot(thetas, risks, look, color=f"C{index}", label=name if look == "-" else None)
            axes.plot(row[key], risks.min(), "o", color=f"C{index}")
        rows.append(row | {"paper": "unmoved" if name == "PHuber" else "infinity, then 0"})
    title = "Figure 2b: risk without (solid) and with (dashed) outliers"
    axes.set(
        title=title, xlabel="theta (dots are minimisers)", ylabel="Empirical risk", ylim=(0, 2)
    )
    axes.legend()
    experiment.save_table("figure2b", rows)
    experiment.save_figure("figure2b", figure)


def draw_atoms() -> Figure:
    figure = Figure(figsize=(7, 3.2))
    axes = figure.subplots()
    for sign, label in ((1, "positive"), (-1, "negative")):
        axes.scatter(sign * ATOMS[:, 0], sign * ATOMS[:, 1], s=300 * MASSES, label=label)
    axes.set(title="Figure 10: the Long-Servedio atoms; area is mass", xlabel="x1", ylabel="x2")
    axes.legend()
    return figure


if __name__ == "__main__":
    runtime.run(main)
