"""Model shape, nodes and pins in, a plan out. Pure functions, with no torch and no Ray."""
