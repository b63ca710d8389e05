# zero3 with the state in host memory.
uses: [dp]
zero: 3
offload: cpu
name: zero_offload
