# zero1 with the gradients sharded too.
uses: [dp]
zero: 2
name: zero2
