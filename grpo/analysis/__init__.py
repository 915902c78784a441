"""`grpo analyze`: where the tokens of some responses go."""
