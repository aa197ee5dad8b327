"""Algorithms on plain arrays, one to a file. Nothing here knows PyMC."""
