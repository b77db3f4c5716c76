"""The one trainer. Internal: docs/library.md lists the public names."""
