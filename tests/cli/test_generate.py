import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.hosts.models import VOCABULARY, tiny_model, tiny_qwen_with_vision
from tests.support import DEVICE


@pytest.fixture
def model(tmp_path):
    """A tiny Qwen3.5, saved in tmp_path. Its token n is the word "wn", and its chat template adds w9."""
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }} w9")
    model = tiny_model("qwen3_5_text")
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize(("flag", "prompt"), [("--chat", [5, 6, 7, 9]), ("--no-chat", [5, 6, 7])])
def test_generate_writes_the_stock_greedy_text(run, model, tmp_path, flag, prompt):
    expected = model.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=6)[0, len(prompt) :]
    outcome = run("generate", tmp_path, "w5 w6 w7", "--max-new-tokens", 6, flag)
    assert outcome.status == 0
    assert outcome.out.split() == [f"w{number}" for number in expected.tolist()]
    assert f"3 layers, backend {'triton' if DEVICE == 'cuda' else 'torch'}" in outcome.err


def test_a_checkpoint_with_a_vision_tower_writes_text(run, model, tmp_path, monkeypatch):
    # For this model type, later versions of Transformers insist on Qwen's own tokenizer class.
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", PreTrainedTokenizerFast.from_pretrained)
    published = tiny_qwen_with_vision()
    published.save_pretrained(tmp_path)
    expected = published.generate(torch.tensor([[5, 6, 9]], device=DEVICE), max_new_tokens=6)[0, 3:]
    outcome = run("generate", tmp_path, "w5 w6", "--max-new-tokens", 6)
    assert outcome.status == 0, outcome.err
    assert outcome.out.split() == [f"w{number}" for number in expected.tolist()]


def test_a_temperature_samples(run, model, tmp_path):
    command = "generate", tmp_path, "w5", "--max-new-tokens", 6, "--temperature", 5
    assert run(*command).out != run(*command).out


@pytest.mark.parametrize("prompt", ["", " "])
def test_an_empty_prompt_is_refused(run, model, tmp_path, prompt):
    run("generate", tmp_path, prompt, "--no-chat").assert_fails_with("prompt")


def test_a_folder_without_a_model_is_named(run, tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        run("generate", folder, "hello").assert_fails_with(f"{folder} is not a folder with a config.json")


def test_damaged_weights_are_reported(run, model, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    run("generate", tmp_path, "w5").assert_fails_with(f"cannot load {tmp_path}")


def test_without_transformers_it_says_what_to_install(run, model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    run("generate", tmp_path, "w5").assert_fails_with("pip install")
