"""Self-contained HTML pages: templates that escape everything, and pictures inlined."""

import base64
import contextlib
import hashlib
import importlib.resources
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from PIL import Image

from robust_clip._src.version import __version__

# Okabe and Ito's palette, which most colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")

# Its page.html is the frame of every page.
_PACKAGE = "robust_clip.reports"
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A dollar sign in a user's text is a dollar sign.
    "svg.fonttype": "none",  # The browser sets the text, and has fonts for every script.
    "svg.hashsalt": "robust_clip",
}


@contextlib.contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def render(
    template: str, script: str | None = None, package: str = _PACKAGE, **values: object
) -> str:
    """Fills a template of `package`, whose `script` is the only one that the page may run."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, _PACKAGE)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda value: f"{100 * value:.1f}%"
    environment.filters["count"] = lambda value: f"{round(value):,}"
    code = script and (importlib.resources.files(package) / "templates" / script).read_text()
    digest = base64.b64encode(hashlib.sha256((code or "").encode()).digest()).decode()
    values |= {"script": code, "script_hash": digest, "version": __version__}
    return environment.get_template(template).render(**values)


def inline_figure(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _data_url("image/svg+xml", buffer)


def inline_pixels(pixels: np.ndarray, side: int = 160) -> str:
    """One [H, W, C] example, stretched to the full range of brightness."""
    values = np.nan_to_num(pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]).astype(
        float
    )
    values = (values - values.min()) * 255 / (np.ptp(values) or 1)
    return inline_picture(Image.fromarray(values.round().astype(np.uint8)), side)


def inline_picture(picture: Image.Image, side: int = 160) -> str:
    picture, buffer = picture.convert("RGB"), io.BytesIO()
    picture.thumbnail((side, side))
    # The default method takes twice as long, for files that are hardly smaller.
    picture.save(buffer, "webp", method=2, quality=70 if max(picture.size) > 64 else 95)
    return _data_url("image/webp", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
