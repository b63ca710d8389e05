# Data and pipeline parallelism: every replica is a pipeline.
name: dp_pp
uses: [dp, pp]
zero: 0
