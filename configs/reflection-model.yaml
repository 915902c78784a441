# For `grpo distill`: REA-RL's reflection model.
model: Qwen/Qwen2.5-7B-Instruct
output_dir: runs/reflection-model
labels: runs/labels/labels.jsonl
train:
  lr: 2e-5
  schedule: cosine
  warmup_ratio: 0.1
  lora: {rank: 16, alpha: 32}
  epochs: 1
  checkpoint_every: 50
