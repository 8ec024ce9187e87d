"""Warms a model up, generates from random prompts, and prints the kernels that were compiled late.

    python -m tests.hosts.warmed TARGET CALLS MODEL...

It needs a process outside Triton's interpreter. With a TARGET of "gpu" everything really compiles and runs.
"""

import contextlib
import json
import random
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM

import plait
from plait.hosts.transformers import enable
from tests.hosts.models import tiny_model, tokens
from tests.startup.serving import noting_compiles, pretending
from tests.support import DEVICE

QWEN = {"linear_key_head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN |= {"head_dim": 256, "num_attention_heads": 4}
CHANGES = {"qwen3_5_text": QWEN, "qwen3_5_moe_text": QWEN, "qwen3_next": QWEN}


def load(name):
    """Loading decides which weights stay in fp32."""
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(name, **CHANGES.get(name, {})).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", experts_implementation="eager")
    for parameter in model.parameters():  # in the mapped file they are not aligned, as they are on a GPU
        parameter.data = parameter.data.clone()
    return model.to(DEVICE)


def generate_at_random(model):
    ids = tokens(random.choice([1, 1, 2, 3, 16]), random.choice([1, 2, 5, 16, 37, 64, 255, 300]))
    padding = torch.randint(ids.shape[1], (len(ids), 1)) * random.randrange(2)
    mask = (torch.arange(ids.shape[1]) >= padding).long().to(DEVICE)
    options = {"cache_implementation": random.choice([None, "static"]), "disable_compile": True}
    model.generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False, **options)


def compiled_late(name, calls):
    model = load(name)
    warmed = plait.warmup(model.config, host="transformers", device=DEVICE, progress=False)
    enable(model)
    with noting_compiles("cpu") as late:
        for _ in range(calls):
            generate_at_random(model)
    return vars(warmed) | {"late": late}


if __name__ == "__main__":
    random.seed(0)
    target, calls, *names = sys.argv[1:]
    with contextlib.nullcontext() if target == "gpu" else pretending(target):
        print(json.dumps({name: compiled_late(name, int(calls)) for name in names}))
