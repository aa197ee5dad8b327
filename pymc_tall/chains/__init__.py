"""The life of one chain: start, tune, draw, stats."""
