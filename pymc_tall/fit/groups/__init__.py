"""Set-up for models with many small groups, where no subsample can stand for the rows."""
