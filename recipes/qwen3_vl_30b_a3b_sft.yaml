# Qwen3-VL-30B-A3B on chats with pictures and video, for 16 devices of 64 GB or more.
task: sft
output: runs/qwen3-vl-30b-a3b-sft
model:
  path: Qwen/Qwen3-VL-30B-A3B-Instruct
  freeze: [visual.patch_embed, visual.pos_embed, visual.blocks] # the tower, but not its mergers
data:
  train: chats.jsonl
  max_length: 8192
  media:
    max_pixels: 1048576 # 1,024 tokens a picture
    max_frames: 64
    max_video_pixels: 8388608 # 4,096 tokens a clip
train:
  epochs: 1
  batch_size: 128
  save_every: 200
  balance_loss: 0.001
optimizer:
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
parallel:
  devices: 16
  expert: 8 # tokens then travel only within a machine of 8 devices
