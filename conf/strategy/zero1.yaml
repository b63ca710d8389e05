# ZeRO-1: data parallelism with the optimizer state sharded over the replicas.
name: zero1
uses: [dp]
zero: 1
