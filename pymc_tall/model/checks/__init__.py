"""What is wrong with a model, its rows, or our reading of it."""
