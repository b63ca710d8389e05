# Data parallelism: every GPU holds the whole model and computes a part of the batch.
name: ddp
uses: [dp]
zero: 0
