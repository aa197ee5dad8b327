"""The way of a Taylor proxy, with a few rows a step."""
