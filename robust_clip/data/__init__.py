"""Readers, one per source, all giving a Dataset. Internal: docs/library.md lists the public names."""
