"""Faster ways to compute the same numbers. `options` names them, and needs no torch."""
