"""The benchmarks take their flags and write their results as the scripts in experiments/ do."""

import pathlib
import sys

sys.path.append(str(pathlib.Path(__file__).resolve().parents[1] / "experiments"))

from script import Experiment, ScriptFlags, TrainingFlags

__all__ = ["Experiment", "ScriptFlags", "TrainingFlags"]
