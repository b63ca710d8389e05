# Context parallelism: every sequence is split over the GPUs.
uses: [cp]
name: cp
