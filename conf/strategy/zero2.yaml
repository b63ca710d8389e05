# ZeRO-2: the optimizer state and the gradients are sharded over the replicas.
uses: [dp]
zero: 2
name: zero2
