"""Turning prompts into responses: token ids in, token ids out."""
