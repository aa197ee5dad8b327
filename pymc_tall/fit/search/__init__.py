"""The search for modes, which comes before any way is chosen."""
