"""REA-RL's revision: find where a response has its result, cut it there, and let it finish."""
