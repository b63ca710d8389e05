"""Everything that needs a GPU, in parts of under 8 minutes. It needs no network, Ray or Hydra."""
