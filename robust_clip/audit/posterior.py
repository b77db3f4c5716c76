from robust_clip.audit.arrays import rows_to_one  # noqa: F401  # SHIM
