"""Set-up, as named stages."""
