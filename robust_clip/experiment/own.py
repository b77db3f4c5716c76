from robust_clip.experiment.user_code import Supplied as Own  # noqa: F401  # SHIM
