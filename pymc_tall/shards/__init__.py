"""Divide and conquer: sample each shard of the rows by itself, then combine the draws."""
