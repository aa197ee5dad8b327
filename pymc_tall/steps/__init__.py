"""The public step classes, thin layers over a base class that owns the life of a chain."""
