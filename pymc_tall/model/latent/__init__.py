"""Variables with entries of their own for each row or block, integrated out exactly."""
