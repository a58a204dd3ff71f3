# Teaches a small model to prefer short answers. Put your own pairs in train.jsonl.
task: dpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: $here/train.jsonl
  eval: $here/eval.jsonl
  max_length: 512  # tokens; raise it for longer rows
dpo:
  beta: 0.1
train:
  epochs: 1
  batch_size: 4
optimizer:
  lr: 5.0e-6
