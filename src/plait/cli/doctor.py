"""`plait doctor`."""

import os
import platform
import warnings
from collections.abc import Callable

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

import plait
from plait.cli.common import CommandError, best_device, describe_device, first_line
from plait.core.backend import why_not_hopper, why_not_triton
from plait.core.op import Choice, record_choices
from plait.core.packages import installed_version
from plait.core.trial import untested_triton
from plait.residual.bank import premix_rows, score_rows


def _version(distribution: str) -> str:
    return installed_version(distribution) or "not installed"


def _triton_version() -> str:
    try:
        import triton  # its distribution's name varies with the build of PyTorch
    except ImportError:
        return "not installed"
    return str(triton.__version__)


def _tiny_calls(device: torch.device) -> dict[str, Callable[[], object]]:
    """One call of each op, in bf16 at head size 128."""

    def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    x, per_head, weight = zeros(1, 1, 2, 128), zeros(1, 1, 2), zeros(128)
    pages = zeros(1, 16, 2, 128), zeros(1, 16, 2, 128), zeros(1, 1, dtype=torch.int32)
    lengths = torch.ones(1, dtype=torch.int32, device=device)
    lse, state = zeros(1, 2, 1, dtype=torch.float32), zeros(1, 2, 128, 128, dtype=torch.float32)
    slot, records = zeros(1, dtype=torch.int32), [zeros(1, 2, 2, 128, dtype=torch.float32) for _ in "dk"]
    ring = plait.ReplayRing(records[0], records[1], zeros(1, 2, 2, dtype=torch.float32), torch.zeros_like(slot))
    # Made by hand, so that a broken delta_verify does not count against delta_commit.
    drafts = plait.Drafts(ring.d, ring.k, ring.g, torch.tensor([[1, 3]], dtype=torch.int32, device=device), None)
    bank, scores = zeros(1, 3, 2048), zeros(1, 3, 4, dtype=torch.float32)
    return {
        "attention": lambda: plait.attention(x, x, x, causal=True),
        "paged_attention": lambda: plait.paged_attention(x, *pages, lengths, causal=True),
        "append_kv": lambda: plait.append_kv(x, x, *pages, lengths),
        "merge_attention": lambda: plait.merge_attention([x, x], [lse, lse]),
        "delta_prefill": lambda: plait.delta_prefill(x, x, x, per_head, per_head, state),
        "delta_decode": lambda: plait.delta_decode(x[0], x[0], x[0], per_head[0], per_head[0], state),
        "delta_verify": lambda: plait.delta_verify(x, x, x, per_head, per_head, state),
        "delta_commit": lambda: plait.delta_commit(state, drafts, slot),
        "replay_advance": lambda: plait.replay_advance(ring, slot),
        "replay_flush": lambda: plait.replay_flush(state, ring, slot),
        "replay_reset": lambda: plait.replay_reset(ring, slot),
        "causal_conv": lambda: plait.causal_conv(x[0], zeros(128, 4)),
        "gated_norm": lambda: plait.gated_norm(x, x, weight),
        "attn_residual": lambda: plait.attn_residual(zeros(1, 2048), bank, zeros(2048), nvb=2),
        "residual_score": lambda: score_rows(bank, zeros(4, 2048), torch.empty_like(scores), 1e-6),
        "residual_premix": lambda: premix_rows(bank, scores),
    }


def _hopper_status(device: torch.device) -> str:
    if reason := why_not_hopper(device):
        return f"cannot run: {reason}"
    if version := untested_triton():
        return f"untested on Triton {version}, so each runs only if it agrees with its Triton kernel"
    return "can run"


def _facts(device: torch.device) -> Table:
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("PLAIT_")]
    if "TRITON_INTERPRET" in os.environ:
        settings.append(f"TRITON_INTERPRET={os.environ['TRITON_INTERPRET']}")
    facts = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    facts.add_row("plait", _version("plait-attn"))
    facts.add_row("Python", platform.python_version())
    facts.add_row("PyTorch", torch.__version__)
    facts.add_row("Triton", _triton_version())
    facts.add_row("Transformers", _version("transformers"))
    facts.add_row("SGLang", _version("sglang"))
    facts.add_row("Device", describe_device(device))
    facts.add_row("Triton kernels", f"cannot run: {reason}" if (reason := why_not_triton(device)) else "can run")
    facts.add_row("Hopper kernels", _hopper_status(device))
    facts.add_row("Settings", " ".join(settings) or "no PLAIT_* variable is set")
    return facts


def _why(choice: Choice, device: torch.device) -> str:
    if not choice.passed_over:
        return "asked for" if os.environ.get("PLAIT_BACKEND") else "the best"
    if device.type != "cuda":  # the same for every op, and the facts above have the details
        return "PyTorch sees no GPU"
    return "\n".join(f"not {backend}: {reason}" for backend, reason in choice.passed_over.items())


def doctor() -> None:
    """Say which backend each op gets here, and why."""
    console, device = Console(markup=False, highlight=False), best_device()
    console.print(_facts(device))
    table, failed = Table("op", "backend", "why", box=box.SIMPLE_HEAD), []
    for op, call in _tiny_calls(device).items():
        try:
            with record_choices() as choices, warnings.catch_warnings():
                warnings.simplefilter("ignore", plait.FallbackWarning)  # the table says the same
                call()
        except Exception as error:  # whatever is broken, the other ops are still worth reporting
            failed.append(op)
            table.add_row(op, "none", first_line(error), style="red")
            continue
        table.add_row(op, choices[0].backend, _why(choices[0], device))
    console.print(table)
    if failed:
        raise CommandError(f"cannot run {', '.join(failed)}: the table says why")
