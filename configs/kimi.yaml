# Kimi k1.5's length reward (arXiv 2501.12599), in the PEAR recipe's setting.
extends: base.yaml
output_dir: runs/kimi
rewards:
  kimi: {}
