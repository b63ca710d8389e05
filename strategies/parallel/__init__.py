"""Each module of this package implements one kind of parallelism, or a part of one."""
