# ZeRO-3 with the master weights, gradients and optimizer state offloaded to host memory.
uses: [dp]
zero: 3
offload: cpu
name: zero_offload
