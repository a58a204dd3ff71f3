# Teaches a small model to answer briefly, by RL with a reward of your own: see reward.py.
task: rlvr
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: $here/train.jsonl
  eval: $here/eval.jsonl
  max_length: 512  # tokens; raise it for longer rows
reward: $here/reward.py:reward
rollout:
  group_size: 8
  max_new_tokens: 16
train:
  steps: 6
  batch_size: 4
optimizer:
  lr: 2.0e-5
