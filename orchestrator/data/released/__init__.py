"""This package reads data as versions 1 and 2 of the token cache did, for resumed runs."""
