"""The ways that read all rows, or all those of small groups, at each gradient."""
