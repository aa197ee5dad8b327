"""Acceptance tests and their stopping rules."""
