"""This package trains on one rank. It runs without Ray and Hydra."""
