"""This package builds, stores and verifies the token cache."""
