model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  new_tokens: ["<answer>", "</answer>"]
data:
  path: examples/quiz.jsonl
  columns: {prompt: problem, completion: solution}
  eval_fraction: 0.2
  seq_len: 128
lora:
  rank: 8
optim:
  lr: 3e-3
  warmup_fraction: 0.05
train:
  global_batch: 2
  epochs: 12
  eval_every_steps: 4
  patience: 3
log:
  samples: 3
  sample_tokens: 20
