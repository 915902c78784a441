# DAST's score as a GRPO reward, in the PEAR recipe's setting. Its paper trains offline on pairs.
extends: base.yaml
output_dir: runs/dast
rewards:
  dast: {}
