# A LoRA for Wan2.1 text-to-video, 1.3B, on one device of 32 GB or more, or on several. See docs/wan.md.
task: diffusion
output: runs/wan2.1-t2v-1.3b-lora
model:
  path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  lora: {rank: 32}
data:
  train: clips # videos or pictures, with a metadata.csv or a .txt file beside each
diffusion:
  sizes: [832x480, 480x832, 624x624]
  frames: [17, 33, 49, 65, 81]
  shift: 3.0
  preview:
    prompts: [A cat walks through tall grass at dusk.]
    frames: 33
train:
  steps: 1000
  batch_size: 8
  save_every: 100
  eval_every: 250
optimizer:
  lr: 1.0e-4
  weight_decay: 0.01
  warmup_steps: 20
