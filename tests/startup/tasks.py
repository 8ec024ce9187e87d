"""A warm-up's task for a GPU that need not be here."""

from types import SimpleNamespace
from unittest import mock

import torch

from plait.startup.model import Linear, Model
from plait.startup.rehearsal import Serving
from plait.startup.task import Task

SERVING = Serving(torch.bfloat16, torch.float32, torch.bfloat16, page_size=None, ring=0, drafts=0)
TASK = Task(Model(Linear(1, "gdn", 2, 4), None), SERVING, "sglang", torch.device("cuda", 0), jobs=2)


def on_gpu(**changes):
    gpu = {"name": "H200", "major": 9, "minor": 0, "multi_processor_count": 132} | changes
    return mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(**gpu))
