# Data and tensor parallelism: every replica is a tensor-parallel group.
name: dp_tp
uses: [dp, tp]
zero: 0
