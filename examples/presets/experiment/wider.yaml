# @package _global_
# A whole experiment in one file, here swept over two learning rates:
#
#   python -m orchestrator --config-dir examples/presets +experiment=wider --multirun optim.lr=1e-3,3e-3
defaults:
  - override /strategy: zero1

model:
  architecture:
    hidden_size: 192
    intermediate_size: 512
cluster:
  nodes: 1
train:
  steps: 30
optim:
  warmup_steps: 5
