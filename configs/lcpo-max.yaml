# L1-Max, in the PEAR recipe's setting: each prompt states a length to stay under.
extends: base.yaml
output_dir: runs/lcpo-max
data:
  instruction: 'Reason step by step, and put your final answer in \boxed{}. Use at most {target} tokens.'
  target_tokens: [100, 4000]
rewards:
  lcpo_max: {}
