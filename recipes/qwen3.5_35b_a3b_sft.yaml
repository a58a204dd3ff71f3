# Qwen3.5-35B-A3B on long chats, with or without pictures, for 16 devices of 64 GB or more.
task: sft
output: runs/qwen3.5-35b-a3b-sft
model:
  path: Qwen/Qwen3.5-35B-A3B
  freeze: [visual]
data:
  train: chats.jsonl
  max_length: 16384
  media: {max_pixels: 1048576}
train:
  epochs: 1
  batch_size: 64
  save_every: 200
  balance_loss: 0.001
optimizer:
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
parallel:
  devices: 16
  sequence: 2
  expert: 8 # tokens then travel only within a machine of 8 devices
