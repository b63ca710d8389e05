"""This package reads data files into a token cache, and draws each step's rows from that."""
