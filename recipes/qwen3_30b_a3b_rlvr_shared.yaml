# RLVR of Qwen3-30B-A3B on 16 NPUs of 64 GB, in one machine or two: trainer and vLLM take turns on all of them.
# It has not been run on an NPU. See docs/placement.md.
task: rlvr
output: runs/qwen3-30b-a3b-rlvr-shared
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: math.jsonl
  max_length: 6144
reward: math
algorithm:
  name: grpo
  correction: {cap: 2.0} # for the gap between vLLM's probabilities and the trainer's
rollout:
  engine: vllm
  tensor_parallel: 4
  group_size: 8
  max_new_tokens: 4096
  vllm: {gpu_memory_utilization: 0.7}
train:
  steps: 500
  batch_size: 64
optimizer:
  lr: 1.0e-6
parallel:
  devices: 16
  expert: 8
