"""A paper's whole recipe as one command."""
