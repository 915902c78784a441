"""Whether it worked: sampling on test sets, their figures, and one model against another."""
