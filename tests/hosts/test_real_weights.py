"""A published model writes the same text on plait."""

import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from plait.core.op import record_choices
from plait.hosts.transformers import enable
from tests.support import DEVICE

HUB_PATIENCE_SECONDS = 15


def hub_serves(name):
    """In a process of its own, since no client timeout bounds a name lookup or the client's retries."""
    probe = f"import huggingface_hub; huggingface_hub.model_info({name!r})"
    try:
        return subprocess.run([sys.executable, "-c", probe], timeout=HUB_PATIENCE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def load(name, **options):
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", **options)
    return model.to(DEVICE), AutoTokenizer.from_pretrained(name, padding_side="left", **options)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3.5-0.8B"])
def test_the_greedy_text_is_stock(name):
    try:
        model, tokenizer = load(name, local_files_only=True)
    except OSError:
        if not hub_serves(name):
            pytest.skip(f"{name} is not cached and cannot be fetched")
        model, tokenizer = load(name)
    questions = ["What is the capital of France?", "Explain in one sentence why the sky is blue on a clear day."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def write():
        return tokenizer.batch_decode(model.generate(**inputs.to(DEVICE), max_new_tokens=16, do_sample=False))

    expected = write()
    assert len(enable(model)) == model.config.num_hidden_layers
    with record_choices() as choices:
        assert write() == expected
    assert choices
    assert "Paris" in expected[0]
