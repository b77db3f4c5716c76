"""The stored formats: folders, checkpoints, locks and readers of older versions. Internal."""
