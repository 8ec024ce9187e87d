"""`generate` on a model shaped like Qwen3.5-4B, with random weights: stock Transformers, or with plait enabled."""

import gc
import inspect
import time
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

CONTENDERS = ("stock", "plait")
TOLERANCE = 0.1  # both sides round to bf16 through every layer
_CHECKED_TOKENS = 4
_FULL_ATTENTION_EVERY = 4


@dataclass(frozen=True)
class Sizes:
    """By their names in the model's config."""

    hidden_size: int = 2560
    intermediate_size: int = 9216
    vocab_size: int = 248320
    num_hidden_layers: int = 32
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 256
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128


QWEN3_5_4B = Sizes()


@dataclass(frozen=True)
class Generation:
    first_token_ms: float
    tokens_per_s: float
    error: float  # relative L2, of the first few tokens' logits against those of the stock model run eagerly
    stock_uses_fla: bool  # or else Transformers' own PyTorch code


class WrongLogits(Exception):
    """A contender is not timed if it disagrees with the stock model."""


def _draw(name: str, weight: Tensor) -> None:
    """With Transformers' own initial weights, rounding grows tenfold through the layers, and hides a wrong mixer."""
    if name.endswith("A_log"):  # a long memory
        weight.uniform_(-6, -1)
    elif name.endswith("q_norm.weight"):  # or attention would average thousands of values away
        weight.fill_(2)
    elif name.endswith("embed_tokens.weight"):
        weight.normal_()
    elif weight.dim() > 1:
        gain = 0.2 if name.endswith(("out_proj.weight", "down_proj.weight")) else 1  # a layer changes a token little
        weight.normal_(std=gain * weight.shape[-1] ** -0.5)


def build_model(sizes: Sizes, device: str) -> Any:
    """The same weights each time."""
    from transformers import AutoConfig, AutoModelForCausalLM

    layers = range(1, sizes.num_hidden_layers + 1)
    kinds = ["linear_attention" if number % _FULL_ATTENTION_EVERY else "full_attention" for number in layers]
    config = AutoConfig.for_model("qwen3_5_text", **asdict(sizes), layer_types=kinds, tie_word_embeddings=True)
    with torch.random.fork_rng([device] if torch.device(device).type == "cuda" else []), torch.device(device):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
        for name, parameter in model.named_parameters():
            _draw(name, parameter)
    return model


def make_prompt(model: Any, tokens: int) -> Tensor:
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def stock_uses_fla() -> bool:
    """Transformers settles that when it imports the model's file."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    from plait.hosts.transformers.reroute import unboxed

    chosen = inspect.getclosurevars(unboxed(modeling_qwen3_5.torch_chunk_gated_delta_rule)).nonlocals
    return str(chosen["implementation"].__module__).startswith("fla.")


class _Clock:
    """A streamer. It is handed the prompt, and then each token once that has reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _generate(model: Any, prompt: Tensor, new_tokens: int, **options: Any) -> Any:
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, **options)


def first_logits(model: Any, prompt: Tensor, script: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
    """(logits, the prompt and its tokens). Near-ties part two runs, so one can follow the other's `script`."""

    def follow(so_far: Tensor, scores: Tensor) -> Tensor:
        return scores if script is None else scores.scatter(1, script[:, so_far.shape[1], None], torch.inf)

    outputs = {"output_logits": True, "return_dict_in_generate": True}
    result = _generate(model, prompt, _CHECKED_TOKENS, logits_processor=[follow], **outputs, **options)
    return torch.cat(result.logits), result.sequences


def time_generation(model: Any, prompt: Tensor, new_tokens: int, **options: Any) -> tuple[float, float]:
    """(milliseconds to the first token, tokens a second after it), in one call."""
    if prompt.is_cuda:
        torch.cuda.synchronize(prompt.device)
    clock, start = _Clock(), time.perf_counter()
    _generate(model, prompt, 1 + new_tokens, streamer=clock, **options)
    _, first, *later = clock.times
    return 1e3 * (first - start), len(later) / (later[-1] - first)


def compile_options(device: str, capacity: int, backend: str = "inductor") -> dict[str, Any]:
    """On a static cache `generate` compiles its decode step, but by itself only on a GPU."""
    from transformers import CompileConfig

    config = CompileConfig() if backend == "inductor" else CompileConfig(backend=backend, mode=None)
    config._compile_all_devices = torch.device(device).type != "cuda"
    return {"cache_implementation": "static", "max_cache_len": capacity, "compile_config": config}


def measure(
    contender: str,
    device: str,
    *,
    compiled: bool = False,
    sizes: Sizes = QWEN3_5_4B,
    prompt_tokens: int = 8192,
    new_tokens: int = 64,
    repeats: int = 3,
    compile_backend: str = "inductor",
) -> Generation:
    """Greedy decoding at batch 1: medians of `repeats` calls, after a check and a warm-up. Raises `WrongLogits`."""
    from plait.hosts.transformers import enable

    if contender not in CONTENDERS:
        raise ValueError(f"contender must be one of {', '.join(CONTENDERS)}, not {contender!r}")
    gc.collect()  # an earlier model's layers are in cycles
    model = build_model(sizes, device)
    prompt = make_prompt(model, prompt_tokens)
    expected, script = first_logits(model, prompt)
    if contender == "plait":
        enable(model)
    options = {}
    if compiled:
        torch.compiler.reset()  # or an earlier model's graphs count towards the limit on recompiling
        options = compile_options(device, prompt_tokens + max(1 + new_tokens, _CHECKED_TOKENS), compile_backend)

    error = float((first_logits(model, prompt, script, **options)[0] - expected).norm() / expected.norm())
    if not error <= TOLERANCE:
        raise WrongLogits(f"{contender}'s logits differ from the stock model's by {error:.3g}, above {TOLERANCE}")
    _, *runs = (time_generation(model, prompt, new_tokens, **options) for _ in range(1 + repeats))
    first_token_ms, tokens_per_s = map(median, zip(*runs, strict=True))
    return Generation(first_token_ms, tokens_per_s, error, stock_uses_fla())
