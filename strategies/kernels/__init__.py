"""This package holds the fast paths: faster ways to compute the same numbers."""
