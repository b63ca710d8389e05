"""This package is the command line, `python -m orchestrator`."""
