"""SHIM."""

from robust_clip.data.features import preprocessing as p

Piece, append, find = p.Quartile, p.with_quartiles, p.find_quartiles
