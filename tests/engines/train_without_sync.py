"""`train.py`, but an engine is only told that it has the new weights."""

import sys

from grpo.cli import main
from grpo.learning.learner import Learner

Learner.changed_weights = lambda learner: iter(())
sys.exit(main(["train", *sys.argv[1:]]))
