"""Random numbers for one purpose, which share nothing with another's, or with ``default_rng(seed)``."""

import zlib

import numpy as np


def stream(seed: int, *purpose: object) -> np.random.Generator:
    """Return the same generator for the same seed and words."""
    key = [zlib.crc32(str(word).encode()) for word in purpose]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
