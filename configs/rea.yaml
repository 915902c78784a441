# REA-RL with both its parts. `grpo label` and `grpo distill` make the reflection model, and
# `make repro-rea` runs all three.
extends: rea-reward.yaml
output_dir: runs/rea
revision: {detector: model, model: runs/reflection-model/model}
