"""Facts about a PyMC model's graph: shapes, values and what depends on what."""
