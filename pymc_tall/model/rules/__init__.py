"""Follow the row axis through a graph, and write out what one row computes."""
