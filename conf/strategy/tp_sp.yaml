# Tensor parallelism with sequence parallelism: norms and residuals are split by token too.
uses: [tp]
sequence_parallel: true
name: tp_sp
