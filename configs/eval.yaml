# For `grpo eval`: the four sets that both papers use, at their settings.
eval:
  sets: [gsm8k, math500, aime24, amc23]
  temperature: 0.6
  top_p: 0.95
  max_tokens: 16384
