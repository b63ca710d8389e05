# DDP with the optimizer's state sharded over the replicas.
name: zero1
uses: [dp]
zero: 1
