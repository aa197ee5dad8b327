"""Set-up and what it leaves behind: anchor, expansion, exact rows, bounds, residuals."""
