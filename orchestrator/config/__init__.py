"""Hydra in, typed and checked values out."""
