"""A user's script that trains twice in one process."""

import gc
import sys
from pathlib import Path

import builders
import torch

from grpo import GRPOTrainer
from grpo.learning.network import TreeNetwork

for run in "01":
    config = builders.config(sys.argv[1], Path(sys.argv[2], run), "train.steps=2")
    GRPOTrainer(config, [builders.untied], builders.PROBLEMS).train()
    gc.collect()
    alive = [each for each in gc.get_objects() if type(each) in (TreeNetwork, torch.optim.AdamW)]
    assert not alive, [type(each) for each in alive]
