"""Installs robust_clip. The tools' settings are in pyproject.toml."""

import pathlib
import re

import setuptools

HERE = pathlib.Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "robust_clip/_src/version.py").read_text())[0]
# tokenizers 1.0 has another interface, which transformers does not take yet either.
# huggingface_hub 1.24 can say, with no network, whether a cached model is whole.
PRETRAINED = ["huggingface_hub>=1.24", "tokenizers>=0.22.1,<1"]

setuptools.setup(
    name="robust_clip",
    version=VERSION,
    description="Training classifiers on wrong labels, in JAX.",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=setuptools.find_packages(include=["robust_clip", "robust_clip.*"]),
    package_data={"robust_clip": ["py.typed", "*/templates/*"]},
    python_requires=">=3.11",
    install_requires=[
        "absl-py>=2.0",
        "chex>=0.1.90",
        "flax>=0.11.2",
        "jax>=0.7.2",
        "numpy>=2.0.2",
        "optax>=0.2.6",
        "tensorflow-datasets>=4.9.10",
        "importlib_resources",  # tensorflow-datasets imports it without declaring it.
        "filelock>=3.16",
        "grain>=0.2.18",
        "jinja2>=3.1",
        "lightgbm>=4.6",
        "matplotlib>=3.9",
        "openpyxl>=3.1",
        "orbax-checkpoint>=0.11.28",
        "pandas>=2.2.2",
        "pillow>=11",
        "pooch>=1.8.2",
        "psutil>=6",
        "pydantic>=2.9",
        "pyarrow>=17",
        "safetensors>=0.6.1",
        "scikit-learn>=1.6",
        "scipy>=1.14",
        "tabulate>=0.9",
        "tensorboardX>=2.6.4",
        "threadpoolctl>=3.5",
        "tqdm>=4.66",
        "universal_pathlib>=0.3",
    ],
    extras_require={
        "cuda12": ["jax[cuda12]", "gcsfs"],
        "cuda13": ["jax[cuda13]", "gcsfs"],
        "tpu": ["jax[tpu]", "gcsfs"],
        "tensorflow": [
            "tensorflow-cpu; platform_machine in 'x86_64 AMD64'",
            "tensorflow; platform_machine not in 'x86_64 AMD64'",
        ],
        "pretrained": PRETRAINED,
        "encoders": [*PRETRAINED, "sentence-transformers>=5.2", "transformers>=5"],
        "benchmark": [
            "torch==2.13.0",
            "cleanlab>=2.9",
            "crowd-kit",
            "seqeval",
            "transformers>=5",
            *PRETRAINED,
        ],
        "test": [
            *PRETRAINED,
            "gcsfs",
            "hypothesis",
            "jax!=0.12.2",  # Flax 0.12.12 cannot import its NNX there. Only the tests need that.
            "mpmath",
            "playwright",
            "polars",
            "pytest",
            "pytest-xdist",
            "tensorboard",
        ],
        "lint": ["import-linter", "mypy", "pre-commit", "ruff"],
        "docs": ["jupytext", "mkdocstrings[python]>=1.0", "zensical>=0.1.6,<0.2"],
    },
    entry_points={"console_scripts": ["robust-clip = robust_clip.cli.main:main"]},
)
