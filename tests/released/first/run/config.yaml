model:
  name: null
  path: /moved/base
  architecture: null
data:
  path: /moved/run/rows.jsonl
  text_field: text
  seq_len: 24
  pack: true
  cache_dir: null
train:
  steps: 4
  epochs: null
  global_batch: 3
  precision: fp32
  seed: 0
  max_minutes: null
optim:
  lr: 0.001
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-06
  weight_decay: 0.1
  clip: 0.5
  schedule: constant
  warmup_steps: 0
  min_lr: 0.0
strategy:
  name: auto
  uses: auto
  dp: auto
  pp: auto
  tp: auto
  cp: auto
  ep: auto
  zero: auto
  shard: auto
  micro_batch: auto
  sequence_parallel: auto
  pp_schedule: auto
  recompute: auto
  offload: auto
  offload_dir: null
cluster:
  address: null
  nodes: null
  gpus_per_node: null
  gpu_memory_gib: null
  device: auto
elastic:
  max_restarts: 3
  wait_timeout_s: 1800.0
  keep_pins: false
checkpoint:
  every_steps: null
  every_minutes: 10.0
  keep: 2
  dir: null
run:
  dir: /moved/run
