from robust_clip.runs.storage import staged_in as inside  # noqa: F401 # SHIM
