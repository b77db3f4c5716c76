"""Flax modules. Internal: docs/library.md lists the public names."""
