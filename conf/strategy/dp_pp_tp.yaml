# Data, pipeline and tensor parallelism: every replica is a pipeline of tensor-parallel groups.
name: dp_pp_tp
uses: [dp, pp, tp]
zero: 0
