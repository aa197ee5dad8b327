"""Where rows live: reduce over chunks, and fetch rows by position or by weight."""
