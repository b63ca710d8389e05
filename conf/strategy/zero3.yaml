# ZeRO-3: the weights are sharded too, and a layer is all-gathered only while it runs.
uses: [dp]
zero: 3
name: zero3
