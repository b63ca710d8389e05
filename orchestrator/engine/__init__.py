"""One rank's training. It runs without Ray and Hydra."""
