"""Scalar expressions: their operations, derivatives and intervals, and the programs that run them."""
