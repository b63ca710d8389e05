"""This package checks parallelisms and fast paths against plain reference computations."""
