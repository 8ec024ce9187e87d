"""Times SGLang's hooked calls on a GPU, with plait and without. It is a benchmark, and no test runs it.

    python -m tests.hosts.sglang.time_routes [WORD...]

Every route is forced. Words choose the cases whose names have them all.
Kimi K3's fused decode needs `apache-tvm-ffi` and nvcc.
"""

import sys
from functools import partial
from unittest import mock

import torch
from torch.nn.functional import rms_norm

from plait.bench.timing import time_graph
from tests.hosts.sglang import host
from tests.hosts.sglang.comparing import assert_same
from tests.support import DEVICE, randn

HEADS = {"qwen": (16, 32), "kimi": (32, 32), "k3": (12, 12)}  # Qwen3.5-35B-A3B, Kimi Linear, one of K3's 8 ranks
BATCHES, PROMPT, HIDDEN = (1, 64), 8192, 7168
RING, DRAFTS = 16, 4
LAYERS = 8  # in one graph, each with its own tensors

activations = partial(randn, dtype=host.DTYPE)


def layer_of(model, batch, **options):
    from tests.hosts.sglang.layers import Layer

    return Layer(model, heads=HEADS[model], slots=batch + 1, **options), list(range(1, batch + 1))


def decode(model, batch, ring=0, fused=False):
    layer, slots = layer_of(model, batch, ring=ring)
    if fused:
        layer.fuse_decode(batch)
    return layer.decode(slots, *([(slot + 7) % ring for slot in slots], [0] * batch) if ring else ())


def verify(model, batch, fused=False, **options):
    layer, slots = layer_of(model, batch, drafts=DRAFTS, **options)
    if fused:
        layer.fuse_verify()
    return layer.verify(slots)


def prefill(model):
    layer, slots = layer_of(model, 1)
    return layer.prefill([PROMPT], slots)


def norm(model, tokens):
    from sglang.kernels.ops.attention.fla import fused_norm_gate, layernorm_gated

    x, gate = activations(2, tokens * HEADS[model][1], 128)
    if model == "qwen":
        return partial(layernorm_gated.RMSNorm(128, device=DEVICE, dtype=host.DTYPE), x, gate)
    module = fused_norm_gate.FusedRMSNormGated(128, activation="sigmoid", device=DEVICE, dtype=host.DTYPE)
    module.weight.fill_(1)
    return partial(module, x, gate)


def residual(tokens):
    from sglang.srt.layers.attn_residual import AttnResidual

    from tests.hosts.sglang.residuals import modules_of

    (hidden, prefix), modules = activations(2, tokens, HIDDEN), modules_of(HIDDEN)
    # A server's output norm is one kernel. Without sgl_kernel, SGLang's is several, which would flatter plait.
    out_norm = modules[-1]
    out_norm.forward = lambda x: rms_norm(x, [HIDDEN], out_norm.weight, out_norm.variance_epsilon)
    bank = AttnResidual(hidden, 8, activations(tokens, 4, HIDDEN))
    return lambda: bank.forward(hidden, prefix, *modules)[0]


def merge(tokens):
    from sglang.srt.layers.attention import merge_state

    parts = [x for _ in range(2) for x in (activations(tokens, 12, 128), randn(tokens, 12, dtype=torch.float32))]
    return lambda: merge_state.merge_state_triton(*parts)[0]


def cases():
    for batch in BATCHES:
        steps = {f"{model} decode": partial(decode, model, batch) for model in HEADS}
        steps |= {f"{model} replay": partial(decode, model, batch, ring=RING) for model in ("qwen", "kimi")}
        steps |= {f"{model} verify chain": partial(verify, model, batch) for model in HEADS}
        steps |= {f"{model} verify tree": partial(verify, model, batch, tree=True) for model in HEADS}
        steps["k3 verify ring"] = partial(verify, "k3", batch, ring=RING, raw_ring=True)
        steps["k3 verify fused"] = partial(verify, "k3", batch, fused=True)
        steps["k3 decode fused"] = partial(decode, "k3", batch, fused=True)
        yield from ((f"{name} B{batch}", make) for name, make in steps.items())
    yield from ((f"{model} prefill T{PROMPT}", partial(prefill, model)) for model in HEADS)
    for tokens in (*BATCHES, PROMPT):
        yield from ((f"{model} norm T{tokens}", partial(norm, model, tokens)) for model in HEADS)
        yield from ((f"{make.__name__} T{tokens}", partial(make, tokens)) for make in (residual, merge))


def hooked_calls(step):
    """By route, the calls that plait serves in a step."""
    from plait.hosts.sglang.install import _resolve

    router = host.the_router()
    with mock.patch.object(router, "serve", wraps=router.serve) as serve:
        step()
    return {
        route.name: partial(_resolve(route.target), *args, **kwargs)
        for (route, *args), kwargs in serve.call_args_list
        if not route.needs  # those only steer SGLang, and launch nothing
    }


def on_both_sides(run):
    """(plait's result, SGLang's)"""
    ours = run()
    with host.without_plait():
        return ours, run()


def output_of(make):
    torch.manual_seed(0)
    return {"out": make()()}


def report(name, calls):
    ours, theirs = on_both_sides(lambda: time_graph(lambda: [call() for call in calls]) / len(calls))
    print(f"{name:56} plait {ours:8.1f} us   SGLang {theirs:8.1f} us   {theirs / ours:5.2f}x", flush=True)


def time_case(name, make):
    assert_same(*on_both_sides(partial(output_of, make)))
    steps = [make() for _ in range(LAYERS)]
    calls = [hooked_calls(step) for step in steps]
    # A prefill's two sides take different tensors, and `plait bench` times those kernels.
    routes = [route for route in calls[0] if not route.endswith(" prefill")]
    for route in routes:
        report(f"{name}: {route}", [layer[route] for layer in calls])
    if len(calls[0]) == len(routes) > 1:
        report(f"{name}: the whole step", steps)


def main(words):
    """Returns how many cases failed."""
    failures = 0
    for name, make in cases():
        try:
            if set(words) <= set(name.split()):
                with torch.inference_mode():
                    time_case(name, make)
        except Exception as error:
            failures += 1
            print(f"{name} FAILED: {error!r}", flush=True)
    return failures


if __name__ == "__main__":
    if DEVICE != "cuda":
        sys.exit("there is no GPU to time")
    host.load()
    sys.exit(main(sys.argv[1:]))
