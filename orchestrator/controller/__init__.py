"""This package runs the elastic loop: plan, train, recover from a failure, and plan again."""
