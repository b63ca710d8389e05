# zero2 with the weights sharded too. A layer is gathered only while it runs.
uses: [dp]
zero: 3
name: zero3
