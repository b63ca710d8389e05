"""Speed and memory, as ratios beside a peer in one run. Run them from the repository root."""
