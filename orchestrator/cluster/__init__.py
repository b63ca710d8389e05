"""Everything that touches Ray: the embedded cluster, its inventory and the workers."""
