"""The training state is a set of named global tensors, and each rank holds shards of them.

Initialising, loading a pretrained model, resuming under another layout and exporting are all one
operation: a `ShardSource` copies its values into some `TensorShard`s.

Three types describe a slice of a global tensor. `strategies.weights.LocalShard` says where it lies
in a rank's parameter and which ranks replicate it. `TensorShard` has its name and data.
`ShardMetadata` is a `TensorShard` without the data, for indexes and for code that has no torch.
"""
