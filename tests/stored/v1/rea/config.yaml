model: start
output_dir: rea
seed: 0
data:
  source: sums.jsonl
  split: null
  subset: null
  question_column: null
  answer_column: null
  id_column: null
  limit: null
  instruction: Reason step by step, and put your final answer in \boxed{}.
  system_prompt: null
  target_tokens: null
  shuffle: true
rollout:
  engine: torch
  gpus: []
  tensor_parallel: 1
  prompts_per_step: 1
  group_size: 2
  max_tokens: 4
  temperature: 0.6
  top_p: 1.0
  refill_rounds: 0
revision:
  engine: torch
  gpus: []
  tensor_parallel: 1
  detector: model
  model: reflection-model
  gold: true
  min_chunk: 32
  max_chunk: 128
  cut: normal
  ignored_share: 0.5
  fixed_share: 0.7
  finish_tokens: 256
train:
  lr: 2e-05
  schedule: cosine
  warmup_ratio: 0.1
  adam_betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  precision: fp32
  lora:
    rank: 1
    alpha: 32
  micro_batch_tokens: null
  gradient_checkpointing: auto
  zero_stage: 3
  offload: none
  kl_coef: 0.04
  clip_low: 0.2
  clip_high: 0.2
  advantage_std: group
  loss_mean: group
  importance_cap: 2.0
  skip_all_wrong: true
  checkpoint_every: 10
  keep_checkpoints: 1
  steps: 1
  updates_per_batch: 1
  epochs_per_batch: 1
rewards:
  accuracy:
    weight: 1.0
  length:
    weight: 1.0
  reflection:
    weight: 1.0
    threshold: 0.03
    quantile: 0.2
    keywords:
    - wait
    - alternatively
    - check
    - checks
    - checked
    - checking
    - but
eval:
  sets:
  - source: sums.jsonl
    name: null
    split: null
    subset: null
    question_column: null
    answer_column: null
    id_column: null
  limit: 1
  samples: null
  max_tokens: null
  temperature: 0.6
  top_p: 0.95
  no_think: false
  batch_size: 512
  every: 10
wandb: null
