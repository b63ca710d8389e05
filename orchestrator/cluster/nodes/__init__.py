"""These modules find the nodes that have GPUs, measure them and copy files to them."""
