# Replicas of a pipeline.
name: dp_pp
uses: [dp, pp]
zero: 0
