# Teaches a small model to answer in JSON. Put your own chats in train.jsonl.
task: sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: $here/train.jsonl
  eval: $here/eval.jsonl
  max_length: 512  # tokens; raise it for longer rows
train:
  epochs: 2
  batch_size: 4
optimizer:
  lr: 1.0e-4
