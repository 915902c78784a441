"""Concise GRPO."""
