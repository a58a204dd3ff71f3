# Qwen3.5-9B on chat data, for 8 devices of 64 GB.
task: sft
output: runs/qwen3.5-9b-sft
model:
  path: Qwen/Qwen3.5-9B
  freeze: [visual] # take this out to train the tower too, on rows with pictures
data:
  train: chats.jsonl
  max_length: 8192
  media: {max_pixels: 1048576}
train:
  epochs: 1
  batch_size: 128
  save_every: 200
optimizer:
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
