task: sft
output: run
seed: 0
device: cpu
model:
  path: base
  hub: huggingface
  dtype: auto
  config: {}
  chat_template: null
  trust_remote_code: false
  lora: null
  freeze: []
  export_dtype: auto
data:
  train: rows.jsonl
  eval: null
  shuffle: true
  max_length: 128
  columns: {}
  template_options: {}
  streaming: false
  overlong: skip
  max_overlong: 0.5
  max_unreadable: 0.01
train:
  steps: 4
  epochs: null
  batch_size: 4
  micro_tokens: auto
  share_prefixes: true
  recompute: auto
  offload_activations: false
  balance_loss: 0.0
  save_every: 1
  save_minutes: null
  keep_checkpoints: 1
  eval_every: 50
  deterministic: false
optimizer:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  no_decay: []
  group_lr: {}
  max_grad_norm: 1.0
  schedule: linear
  warmup_steps: 0
  final_lr_ratio: 0.3
  max_skipped: 3
parallel:
  devices: 2
  backend: fsdp2
  replicas: 1
  sequence: 1
  expert: 1
  offload: false
  zero_stage: 3
launch:
  restarts: 0
  hang_seconds: 600.0
  grace_seconds: 600.0
kernels:
  default: auto
  attention: null
  rms_norm: null
  rotary: null
  swiglu: null
  moe_permute: null
  grouped_matmul: null
  moe_unpermute: null
dpo:
  beta: 0.1
  loss: sigmoid
  label_smoothing: 0.0
  reference: live
rollout:
  engine: auto
  endpoint: null
  group_size: 8
  max_new_tokens: 1024
  temperature: 1.0
  top_k: null
  top_p: 1.0
  stop: []
  stop_tokens: []
  max_staleness: 0
  dump: true
  eval:
    samples: 1
    temperature: 0.0
    top_k: null
    top_p: 1.0
    max_new_tokens: null
    levels: 64
algorithm:
  name: grpo
  baseline: group
  scale: group
  reward_clip: null
  credit: episode
  turn_discount: 0.95
  turn_weight: 1.0
  refills: 0
  mask_cut_off: false
  difficulty: null
  discount: 1.0
  critic: null
  kl: null
  whiten: false
  advantage_clip: null
  loss: clip
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  kimi_tau: 0.1
  entropy: 0.0
  correction: null
  aggregate: token_mean
  minibatches: 1
  passes: 1
reward:
  name: math
grading:
  timeout: null
  workers: null
  max_errors: 0.1
  sandbox: true
  sandbox_memory_mb: 1024
env: null
tracking:
  to: []
  project: jumar
  name: null
profile:
  steps: []
