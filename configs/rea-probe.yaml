# Ours: REA-RL with the policy's own probe in place of a reflection model.
extends: rea-reward.yaml
output_dir: runs/rea-probe
revision: {detector: probe}
