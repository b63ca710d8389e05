# Every layer is split over the GPUs of one node.
name: tp
uses: [tp]
