# All weights of Wan2.1 image-to-video, 14B, on 16 devices of 64 GB. See docs/wan.md.
# For text-to-video, set model.path=Wan-AI/Wan2.1-T2V-14B-Diffusers.
task: diffusion
output: runs/wan2.1-i2v-14b
model:
  path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
data:
  train: clips # videos, with a metadata.csv or a .txt file beside each
diffusion:
  sizes: [832x480, 480x832, 624x624]
  frames: [33, 49, 65, 81]
  shift: 3.0
train:
  steps: 500
  batch_size: 8
  save_every: 100
  keep_checkpoints: 2 # about 200 GB each
optimizer:
  lr: 1.0e-5
  weight_decay: 0.01
  warmup_steps: 20
parallel:
  devices: 16
  backend: fsdp2 # or fsdp1
  sequence: 4 # devices that share one clip; it must divide the 40 heads
