"""The public step classes: a thin layer that speaks PyMC."""
