"""Files, then a token cache, then the rows of step N."""
