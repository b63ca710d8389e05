"""This package tests and times all that needs a GPU. It needs no network, Ray or Hydra."""
