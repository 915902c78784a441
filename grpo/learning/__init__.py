"""Turning token ids and a loss into new weights."""
