import json

import pytest

import plait
from plait.bench.model.configs import KIMI_K3, KIMI_LINEAR, QWEN_35B
from plait.startup.config import load_config, read_model
from plait.startup.model import Attention, Linear, Model, Residuals

TEXT = QWEN_35B["text_config"]
QWEN = Model(Linear(30, "gdn", 16, 32), Attention(10, 16, 2, 256, 256))
KIMI = Model(Linear(20, "kda", 32, 32), Attention(7, 32, 32, 192, 128, latent=(512, 64)))


def shapes(source, tp=1):
    return read_model(load_config(source)).sharded(tp)


@pytest.mark.parametrize(
    ("config", "tp", "expected"),
    [
        (QWEN_35B, 1, QWEN),
        (QWEN_35B, 2, Model(Linear(30, "gdn", 8, 16), Attention(10, 8, 1, 256, 256))),
        (QWEN_35B, 8, Model(Linear(30, "gdn", 2, 4), Attention(10, 2, 1, 256, 256))),
        (KIMI_LINEAR, 1, KIMI),
        (
            KIMI_K3,
            8,
            Model(
                Linear(69, "kda", 12, 12, lower_bound=-5),
                Attention(24, 12, 12, 192, 128, latent=(512, 64)),
                Residuals(93, 7168, 12),
            ),
        ),
    ],
)
def test_a_rank_gets_its_share_of_the_heads(config, tp, expected):
    assert shapes(config, tp) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3_next", Model(Linear(36, "gdn", 16, 32), Attention(12, 16, 2, 256, 256))),
        ("qwen3_5", Model(Linear(24, "gdn", 16, 32), Attention(8, 16, 4, 256, 256))),
        ("qwen3_5_moe", QWEN),
        ("kimi_linear", Model(Linear(21, "kda", 32, 32), Attention(6, 32, 32, 192, 128, latent=(512, 64)))),
        (
            "olmo_hybrid",
            Model(Linear(24, "gdn", 30, 30, 96, 192, beta_gate="double_sigmoid"), Attention(8, 30, 30, 128, 128)),
        ),
        ("llama", Model(None, Attention(32, 32, 32, 128, 128))),
        ("gemma2", Model(None, Attention(26, 8, 4, 256, 256, softcap=50))),
        ("gpt_oss", Model(None, Attention(36, 64, 8, 64, 64, sinks=True))),
    ],
)
def test_configs_of_transformers_as_objects_and_as_saved(name, expected, tmp_path):
    config = pytest.importorskip("transformers").AutoConfig.for_model(name)
    config.save_pretrained(tmp_path)
    assert shapes(config) == shapes(tmp_path) == shapes(str(tmp_path / "config.json")) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_35B, indent=2), encoding, newline="\r\n")
    assert shapes(tmp_path) == QWEN


def test_a_name_is_fetched_from_the_hub_only_if_it_is_no_path(monkeypatch, tmp_path):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    (tmp_path / "local/model").mkdir(parents=True)
    (tmp_path / "local/model/config.json").write_text(json.dumps(QWEN_35B))
    (tmp_path / "fetched").write_text(json.dumps(KIMI_LINEAR))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "hf_hub_download", lambda *arguments: asked.append(arguments) or "fetched")
    assert (shapes("local/model"), shapes("owner/model")) == (QWEN, KIMI)
    assert asked == [("owner/model", "config.json")]
    monkeypatch.setattr(hub, "hf_hub_download", lambda *arguments: 1 / 0)
    with pytest.raises(plait.InputError, match="no file or folder owner/model, and the Hugging Face Hub gave no"):
        shapes("owner/model")


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "cannot read .*config.json"), ("{'a': 1}", "is not JSON"), ("", "is not JSON"), ("[]", "got list")],
)
def test_files_that_hold_no_config(text, message, tmp_path):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(plait.InputError, match=message):
        plait.warmup(tmp_path)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {}, "the config has no num_hidden_layers"),
        (TEXT | {"head_dim": "256"}, {}, "head_dim must be a positive integer, got '256'"),
        (TEXT | {"linear_key_head_dim": None}, {}, "has no linear_key_head_dim"),
        (TEXT | {"num_key_value_heads": 3}, {}, "3 KV heads do not divide"),
        (TEXT | {"linear_num_value_heads": 24}, {}, "16 linear key heads do not divide"),
        (TEXT | {"dtype": "int8"}, {}, "the model's dtype is 'int8'"),
        (KIMI_LINEAR | {"linear_attn_config": [1]}, {}, "must be a mapping"),
        ({"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, {}, "plait runs only GDN and KDA"),
        (TEXT, {"tp": 3}, "tp is 3, which does not divide the model's 16 linear key heads"),
        (TEXT, {"tp": 0}, "tp is 0, but must be an int, 1 or more"),
        (TEXT, {"host": "vllm"}, "must be one of native, sglang, transformers"),
        (TEXT, {"dtype": "bf16"}, "dtype is 'bf16', but must be one of bfloat16, float16, float32"),
        (TEXT, {"kv_dtype": "float16"}, "must be one of bfloat16, float8_e4m3fn"),
        (TEXT, {"drafts": 17}, "from 0 to 16"),
        (TEXT, {"page_size": 0}, "page_size is 0"),
        (TEXT, {"device": "gpu"}, "device is 'gpu'"),
        (TEXT, {"device": "cuda:99"}, "PyTorch finds"),
    ],
)
def test_refusals(config, options, message):
    with pytest.raises(plait.InputError, match=f"^warmup: .*{message}"):
        plait.warmup(config, **options)
