"""`doctor` checks a cluster before a run: its GPUs, kernels, links, recovery and storage."""
