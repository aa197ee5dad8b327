"""What a proxy is: expansion, region, bounds, exact rows and residuals."""
