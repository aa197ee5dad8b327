"""Fit the coordinates of ``kernels/transport.py`` to a model's random effects."""
