# REA-RL with its reflection model alone: the reward is Kimi k1.5's.
extends: rea.yaml
output_dir: runs/rea-model
rewards: {accuracy: null, length: null, reflection: null, kimi: {}}
