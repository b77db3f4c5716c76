"""Shows how far a job has come, and the time left."""

import logging
import sys
from typing import Any, Self

import tqdm

from robust_clip.training import cluster
from robust_clip.training.progress import Observer, Progress


class ProgressBar:
    """A bar on a terminal, or in a log file a line every half minute. Quiet below INFO level."""

    def __init__(self, title: str, done: int, total: int, unit: str = "step") -> None:
        self._terminal = sys.stderr.isatty()
        self._bar = tqdm.tqdm(
            desc=title,
            initial=done,
            total=total,
            unit=unit,
            file=sys.stderr if self._terminal else _Lines(),
            mininterval=0.2 if self._terminal else 30,
            maxinterval=60,
            miniters=1,
            bar_format="{desc} {percentage:3.0f}% "
            + ("|{bar}| " if self._terminal else "")
            + "{n}/{total} {unit}s, {elapsed} so far, {remaining} left{postfix}",
            disable=not (
                cluster.is_writer() and logging.getLogger(__name__).isEnabledFor(logging.INFO)
            ),
        )

    def advance(self, count: int) -> None:
        self._bar.update(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()


class StepBar(ProgressBar, Observer):
    """Follows the training loop."""

    def stepped(self, progress: Progress, state: Any, selected: Any, final: bool) -> None:
        if progress.history and "test_accuracy" in (record := progress.history[-1]):
            text = f"loss {record['train_loss']:.3f}, test accuracy {record['test_accuracy']:.1%}"
            self._bar.set_postfix_str(text, refresh=False)
        self.advance(progress.step - self._bar.n)


class _Lines:
    """Turns each redrawing of the bar into a line of its own."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
