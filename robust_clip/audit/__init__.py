"""Labels and out-of-fold outputs in, verdicts out, in NumPy and SciPy alone. Internal."""
