# The PEAR stage of `make demo`, which first makes the starting model.
extends: pear.yaml
model: runs/demo/start/model
output_dir: runs/demo/pear
data: {source: demo}
rollout: {prompts_per_step: 8, group_size: 4, max_tokens: 384}
# The rate falls because, once responses are short, the rewards differ by little but noise.
train: {steps: 12, lr: 1e-5, schedule: linear, checkpoint_every: 12}
