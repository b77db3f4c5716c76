"""The commands, one file each. Internal: docs/library.md lists the public names."""
