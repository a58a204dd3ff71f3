# RLVR of Qwen3-8B on 16 NPUs of 64 GB, in one machine or two: half train while the other half sample.
# It has not been run on an NPU. See docs/placement.md.
task: rlvr
output: runs/qwen3-8b-rlvr-split
model:
  path: Qwen/Qwen3-8B
data:
  train: math.jsonl
  max_length: 6144
reward: math
algorithm:
  name: grpo
  correction: {cap: 2.0} # for the gap between vLLM's probabilities and the trainer's
rollout:
  engine: vllm
  tensor_parallel: 1
  group_size: 8
  max_new_tokens: 4096
  max_staleness: 1
train:
  steps: 500
  batch_size: 64
optimizer:
  lr: 1.0e-6
parallel:
  devices: 16
placement:
  trainer: 0-7
  sampler: 8-15
