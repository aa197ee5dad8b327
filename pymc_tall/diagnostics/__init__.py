"""Checks of a fit, comparisons between fits, and plots."""
