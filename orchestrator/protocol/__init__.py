"""This package defines the messages between the driver and the workers. It needs no torch."""
