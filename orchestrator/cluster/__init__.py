"""This package is the only user of Ray. It finds the nodes, and runs and monitors the workers."""
