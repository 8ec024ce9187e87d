"""Each drop-in against the function that it replaces. Those need a GPU to import, so their source is parsed."""

import ast
import functools
import importlib
import inspect
import pkgutil
from inspect import Parameter

import pytest

import plait.compat
from tests.hosts.sglang.peers import SGLANG, SOURCES, needs_peers

ATTENTION = "sglang.kernels.ops.attention"
# For each module of drop-ins, the upstream modules and their functions. `ours=theirs` is one with another name there.
UPSTREAM = {
    "sglang": {
        f"{ATTENTION}.attn_res": "attn_res_fused_tma",
        f"{ATTENTION}.fla.chunk": "chunk_gated_delta_rule",
        f"{ATTENTION}.fla.fused_recurrent": "fused_recurrent_gated_delta_rule "
        "fused_recurrent_gated_delta_rule_packed_decode fused_recurrent_kda_packed_decode",
        f"{ATTENTION}.fla.kda": "chunk_kda fused_recurrent_kda",
        f"{ATTENTION}.fla.layernorm_gated": "rms_norm_gated",
        f"{ATTENTION}.flash_attention": "flash_attn_varlen_func flash_attn_with_kvcache",
        f"{ATTENTION}.helion.kda_decode": "helion_fused_recurrent_kda_packed_decode",
        f"{ATTENTION}.helion.kda_replayssm": "helion_fused_recurrent_kda_replayssm_decode",
        f"{ATTENTION}.kda_fused_decode": "kda_fused_decode kda_fused_decode_covered=covered",
        f"{ATTENTION}.linear.fused_recurrent_linear_replayssm": "fused_recurrent_linear_replayssm_decode",
        f"{ATTENTION}.linear.fused_sigmoid_gating_recurrent": "fused_sigmoid_gating_delta_rule_update",
        f"{ATTENTION}.merge_state": "merge_state_triton",
        "sglang.kernels.ops.communication.attn_res_collective": "attn_res_fused_direct_ag attn_res_fused_pull_rs "
        "register_comm",
        "sglang.kernels.ops.mamba.causal_conv1d_triton": "causal_conv1d_fn causal_conv1d_update",
        "sglang.multimodal_gen.runtime.layers.attention.backends.ascend_fa": "fused_infer_attention_varlen",
    },
    "fla": {
        "fla.ops.attnres.fused": "fused_attnres",
        "fla.ops.gated_delta_rule.chunk": "chunk_gated_delta_rule",
        "fla.ops.gated_delta_rule.fused_recurrent": "fused_recurrent_gated_delta_rule",
        "fla.ops.kda.chunk": "chunk_kda",
        "fla.ops.kda.fused_recurrent": "fused_recurrent_kda",
    },
    "flash_attn4": {
        "flash_attn.cute.interface": "flash_attn_combine flash_attn_func flash_attn_varlen_func get_scheduler_metadata",
    },
}
WITHOUT_A_WHEEL = {"flash_attn2", "flash_attn3"}  # pip would have to build them, with CUDA
# Upstream requires these multicast pointers. plait does not use them, and a caller outside SGLang has none.
OPTIONAL_HERE = {"attn_res_fused_direct_ag": "output_mc_ptr", "attn_res_fused_pull_rs": "input_mc_ptr"}
PAIRS = {
    (library, name.partition("=")[0]): (module, name.rpartition("=")[2])
    for library, modules in UPSTREAM.items()
    for module, names in modules.items()
    for name in names.split()
}


@functools.cache
def parsed(module):
    root = SGLANG if module.startswith("sglang.") else SOURCES
    return ast.parse(root.joinpath(*module.split(".")).with_suffix(".py").read_text()).body


def value_of(node, module):
    """A literal, or the name of one at the module's top level."""
    if isinstance(node, ast.Name):
        assignments = (x for x in parsed(module) if isinstance(x, ast.Assign))
        (node,) = (x.value for x in assignments if ast.unparse(x.targets[0]) == node.id)
    return ast.literal_eval(node)


def upstream_signature(module, name):
    (function,) = (x for x in parsed(module) if isinstance(x, ast.FunctionDef) and x.name == name)
    given = function.args
    positional = [(x, Parameter.POSITIONAL_ONLY) for x in given.posonlyargs]
    positional += [(x, Parameter.POSITIONAL_OR_KEYWORD) for x in given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    rows = [(x, kind, default) for (x, kind), default in zip(positional, defaults, strict=True)]
    rows.append((given.vararg, Parameter.VAR_POSITIONAL, None))
    rows += [(x, Parameter.KEYWORD_ONLY, y) for x, y in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    rows.append((given.kwarg, Parameter.VAR_KEYWORD, None))
    return [
        (x.arg, kind.name, repr(Parameter.empty if default is None else value_of(default, module)))
        for x, kind, default in rows
        if x is not None
    ]


def test_every_drop_in_is_listed():
    libraries = {module.name for module in pkgutil.iter_modules(plait.compat.__path__) if module.name[0] != "_"}
    assert libraries == {*UPSTREAM, *WITHOUT_A_WHEEL}
    exported = {(x, name) for x in UPSTREAM for name in importlib.import_module(f"plait.compat.{x}").__all__}
    assert exported == set(PAIRS)


@needs_peers
@pytest.mark.parametrize(("library", "name"), PAIRS)
def test_a_drop_in_has_its_upstreams_signature(library, name):
    parameters = inspect.signature(getattr(importlib.import_module(f"plait.compat.{library}"), name)).parameters
    required = [x.replace(default=x.empty) if x.name == OPTIONAL_HERE.get(name) else x for x in parameters.values()]
    ours = [(x.name, x.kind.name, repr(x.default)) for x in required]
    assert ours == upstream_signature(*PAIRS[library, name])
