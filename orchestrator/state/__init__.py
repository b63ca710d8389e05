"""State is a set of named global tensors, and a rank holds boxes of them.

Initialising, loading a pretrained model, resuming under another layout and exporting are all one
operation: fill these boxes from a source that has them.
"""
