"""Cut a row's expression into predictors and a formula, and lay out its data."""
