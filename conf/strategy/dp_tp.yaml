# Replicas of a tensor-parallel group.
name: dp_tp
uses: [dp, tp]
zero: 0
