# Teaches a small model to repeat words, by RL over several turns in an environment of your own: see environment.py.
task: agentic
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: $here/environment.py:Echo
  options: {words: 3}
data:
  max_length: 512  # tokens of a whole episode
rollout:
  group_size: 8
  max_new_tokens: 6
  eval: {levels: 16}
train:
  steps: 8
  batch_size: 2
optimizer:
  lr: 2.0e-5
