"""Readers that all give a Dataset. Internal: docs/library.md lists the public names."""
