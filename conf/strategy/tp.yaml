# Tensor parallelism: every layer is sharded over the GPUs of one node.
name: tp
uses: [tp]
