"""Proposals, their metrics and their tuning."""
