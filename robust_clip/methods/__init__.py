"""Ways of training, as pure functions that work in the trainer or in a loop of your own."""

from robust_clip.methods._protocol import Batch, Method, Setup
from robust_clip.methods.supervised import Supervised

__all__ = ["Batch", "Method", "Setup", "Supervised"]
