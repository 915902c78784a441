# PEAR (arXiv 2510.08026). Its reward includes correctness, so there is no accuracy term.
extends: base.yaml
output_dir: runs/pear
rewards:
  pear: {alpha: 1.0}
