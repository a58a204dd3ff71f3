# Qwen3-30B-A3B on chat data, for 16 devices of 64 GB or more. On 8, add parallel.devices=8 parallel.offload=true.
task: sft
output: runs/qwen3-30b-a3b-sft
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: chats.jsonl
  max_length: 8192
train:
  epochs: 1
  batch_size: 128
  save_every: 200
  balance_loss: 0.001
optimizer:
  lr: 1.0e-5
  weight_decay: 0.1
  schedule: cosine
  warmup_steps: 20
parallel:
  devices: 16
  backend: fsdp2
  expert: 8 # tokens then travel only within a machine of 8 devices
