# Data, pipeline and tensor parallelism, with the optimizer state sharded over the replicas.
name: dp_pp_tp_zero1
uses: [dp, pp, tp]
zero: 1
