"""What a proxy is: expansion, region, bounds, direct rows and residuals."""
