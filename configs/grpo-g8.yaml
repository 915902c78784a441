# REA-RL's control for its larger groups: its setting, with accuracy alone and 8 responses.
extends: rea-reward.yaml
output_dir: runs/grpo-g8
rollout: {group_size: 8}
rewards: {length: null, reflection: null}
