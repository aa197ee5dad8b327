"""Methods that follow a stochastic gradient, with no acceptance test."""
