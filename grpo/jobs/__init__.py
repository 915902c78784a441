"""The reflection model's life: sample, label, distil, and revise without training."""
