"""Serves each stack, and reports on its ops and its requests."""

import statistics

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from plait.cli.common import CommandError, best_device, describe_device
from plait.cli.demo.engine import PAGES, SLOTS, Request, serve
from plait.cli.demo.memory import PAGE_SIZE
from plait.cli.demo.mixers import Alone
from plait.cli.demo.probes import CheckingProbe, Probe, relative_error
from plait.cli.demo.stacks import Kimi, Qwen, SpeculativeQwen, Stack

OP_TOLERANCE = 1e-2
REQUEST_TOLERANCE = 5e-2  # every activation of the stack is rounded to bf16, and the reference's are not


def _table(first: str, *numbers: str) -> Table:
    return Table(first, *(Column(name, justify="right") for name in numbers), "", box=box.SIMPLE_HEAD)


def _verdict(error: float, tolerance: float) -> tuple[str, Text]:
    return f"{error:.1e}", Text("ok", "green") if error <= tolerance else Text("MISMATCH", "bold red")


def _report_ops(console: Console, cold: CheckingProbe, warm: Probe) -> list[str]:
    table = _table("op", "backend", "calls", "first ms", "warm ms", "error")
    for op, error in cold.errors.items():
        backends, calls = "+".join(sorted(cold.backends[op])), str(len(cold.seconds[op]))
        first, typical = 1e3 * cold.seconds[op][0], 1e3 * statistics.median(warm.seconds[op])
        table.add_row(op, backends, calls, f"{first:.1f}", f"{typical:.3f}", *_verdict(error, OP_TOLERANCE))
    console.print(table)
    return [op for op, error in cold.errors.items() if error > OP_TOLERANCE]


def _report_requests(console: Console, stack: Stack, requests: list[Request]) -> list[str]:
    table, wrong = _table("request", "arrives", "steps", "slot", "prompt", "new", "logit error"), []
    for number, request in enumerate(requests):
        expected = stack.logits(request.tokens[:-1], Alone(), torch.float64)
        # Pass by pass, or a long prompt would hide a bad decode step.
        pairs = zip(request.logits, expected.split([len(rows) for rows in request.logits]), strict=True)
        error = max(relative_error(*pair) for pair in pairs)
        steps, new = f"{request.steps[0]}-{request.steps[-1]}", request.final_length - request.prompt_length
        facts = number, request.arrival, steps, request.slot, request.prompt_length, new
        table.add_row(*map(str, facts), *_verdict(error, REQUEST_TOLERANCE))
        if error > REQUEST_TOLERANCE:
            wrong.append(f"request {number}")
    console.print(table)
    return wrong


def _report_speculation(console: Console, requests: list[Request]) -> None:
    for number, request in enumerate(requests):
        cached = f", after {request.cached} tokens from the prefix cache" if request.cached else ""
        console.print(f"Request {number} accepted {', '.join(map(str, request.accepted))} drafts{cached}.")
    console.print()


def demo() -> None:
    """Serve two small hybrid models, plainly and speculatively, and check it all against the float64 reference."""
    console, device = Console(markup=False, highlight=False), best_device()
    console.print(f"Serving requests in bf16 on {describe_device(device)}.")
    console.print(f"They share {SLOTS} state slots and {PAGES} pages of {PAGE_SIZE} tokens, all NaN while unused.\n")
    mismatches = []
    with torch.inference_mode():
        for stack in (Qwen(device), Kimi(device), SpeculativeQwen(device)):
            console.print(stack.name, style="bold")
            cold, warm = CheckingProbe(device), Probe(device)
            with console.status("Compiling and checking"):
                serve(stack, cold)
            requests = serve(stack, warm)
            if wrong := _report_ops(console, cold, warm) + _report_requests(console, stack, requests):
                mismatches.append(f"{type(stack).__name__} ({', '.join(wrong)})")
            if stack.speculates:
                _report_speculation(console, requests)
    console.print("first ms includes compilation; warm ms is the median call of a second run.")
    console.print("Errors are the worst relative L2 against the float64 reference.")
    if mismatches:
        raise CommandError(f"results differ from the reference in {' and '.join(mismatches)}")
    console.print(f"All match: ops within {OP_TOLERANCE}, requests within {REQUEST_TOLERANCE}.", style="bold green")
