# The control: the PEAR recipe with accuracy as its only reward.
extends: base.yaml
output_dir: runs/grpo
rewards:
  accuracy: {}
