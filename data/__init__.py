"""Problems, prompts and grading. Nothing here imports torch."""
