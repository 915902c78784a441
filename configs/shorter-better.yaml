# ShorterBetter's reward, in the PEAR recipe's setting.
extends: base.yaml
output_dir: runs/shorter-better
rewards:
  shorter_better: {}
