"""The way of interpolation in the data."""
