# tp with the sequence split between the blocks too.
uses: [tp]
sequence_parallel: true
name: tp_sp
