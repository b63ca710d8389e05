"""Checks that a fast path gives the numbers of its reference."""
