# Every GPU holds the whole model, and takes a share of the batch.
name: ddp
uses: [dp]
zero: 0
