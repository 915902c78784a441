# Arora and Zanette's reward, in the PEAR recipe's setting.
extends: base.yaml
output_dir: runs/arora-zanette
rewards:
  arora_zanette: {}
