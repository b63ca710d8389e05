"""This package finds, loads, measures and exports a model."""
