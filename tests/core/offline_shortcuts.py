"""Shortcuts give a launcher what the ordinary path does. test_shortcut.py runs this file, outside the interpreter."""

import ctypes
import dataclasses
import gc
import re
import struct
import threading
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode
from torch.utils._pytree import tree_map_only

import plait
from plait.compat import fla, sglang
from plait.core import op, shortcut
from plait.core.portable import staged
from plait.core.tape import leaves
from tests.composition import OpCalls
from tests.core.offline import empty, index, offline

bare_norm = plait.gated_norm.__wrapped__  # without a shortcut of its own


class Seen(NamedTuple):
    direct: bool  # whether the call stayed clear of Triton's own launch path
    launches: list
    result: list
    versions: list


class Driver:
    """Runs calls on the stand-in, and describes what they did in terms that do not depend on their addresses."""

    def __init__(self, compiled):
        self.compiled, self.received, self.stream = compiled, [], 0

    def launcher(self, kernel):
        def receive(*arguments):
            grid_and_stream, values = arguments[:4], arguments[9:]
            if kernel.metadata.global_scratch_size:
                values += (triton.runtime._allocation._allocator.get()(8, 8, 0).numel(),)
            self.received.append((kernel.hash, grid_and_stream, flattened(values)))

        return receive

    def see(self, function, *args, **kwargs):
        tensors = tensors_of(args, kwargs)
        before = [version(x) for x in tensors]
        self.compiled.clear()
        self.received.clear()
        result = function(*args, **kwargs)
        made = [x for x in leaves(result) if x is not None]
        scratch = {}

        def place(value):
            if type(value) is not int or value < 1 << 22:  # some builds of Python have their heap this low
                return value
            for number, x in enumerate(tensors + made):
                if 0 <= value - x.untyped_storage().data_ptr() < x.untyped_storage().nbytes():
                    return number, value - x.data_ptr()
            return "scratch", scratch.setdefault(value, len(scratch))

        return Seen(
            not self.compiled,
            [(*head, [place(value) for value in values]) for *head, values in self.received],
            [type(result), *[(x.shape, x.stride(), x.dtype, x.is_inference(), place(x.data_ptr())) for x in made]]
            + [x is y for x in made for y in tensors],
            [version(x) - old for x, old in zip(tensors, before, strict=True)],
        )

    def warm(self, function, *args, **kwargs):
        assert [self.see(function, *args, **kwargs).direct for _ in range(3)][-1]

    def check(self, function, *args, **kwargs):
        """Compares a call with the ordinary one, and says whether it took a shortcut."""
        actual, expected = self.see(function, *args, **kwargs), self.see(function.__wrapped__, *args, **kwargs)
        assert expected.launches
        assert actual[1:] == expected[1:]
        return actual.direct


def tensors_of(args, kwargs):
    return [x for x in leaves((args, *kwargs.values())) if torch.is_tensor(x)]


def version(x):
    return 0 if x.is_inference() else x._version


def flattened(x):
    if torch.is_tensor(x):
        return [x.data_ptr()]
    if dataclasses.is_dataclass(x) and hasattr(x, "base"):
        return [type(x), *flattened(tuple(value for _, value in sorted(vars(x).items())))]
    return ["(", *(leaf for part in x for leaf in flattened(part)), ")"] if isinstance(x, tuple) else [x]


@pytest.fixture
def driver():
    with offline("sm90") as compiled:
        spy = Driver(compiled)
        triton.runtime.driver.active.get_current_stream = lambda device: spy.stream
        launcher = property(lambda kernel: (kernel._init_handles(), spy.launcher(kernel))[1])
        with mock.patch.object(triton.compiler.CompiledKernel, "run", launcher):
            yield spy


def elsewhere(nest):
    """The same metadata, with each tensor in memory of its own."""
    return tree_map_only(torch.Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), nest)


def tokens(*rows, dim=32):
    """q, k and v are views of one projection."""
    q, k, v = (x.unflatten(-1, (-1, dim)) for x in empty(*rows, 8 * dim).split([2 * dim, 2 * dim, 4 * dim], -1))
    return q, k, v, empty(*rows, 4), empty(*rows, 4), torch.empty(3, 4, dim, dim)


def options(**more):
    return {"slots": index(2), "gate": plait.Gate(torch.empty(4), torch.empty(4)), "beta_gate": "sigmoid"} | more


def ring():
    return plait.ReplayRing(torch.empty(3, 4, 16, 32), torch.empty(3, 2, 16, 32), torch.empty(3, 4, 16), index(3))


def fused(*rows):
    conv = plait.Conv(empty(256, 4), empty(3, 256, 3))
    return options(ring=ring(), conv=conv, norm=plait.Norm(empty(*rows, 4, 32), empty(32)))


def drafts(rows=2):
    records = (torch.empty(rows, *shape) for shape in [(4, 4, 32), (2, 4, 32), (4, 4)])
    return plait.Drafts(*records, index(rows, 4), None)


def packed_decode():
    gates = empty(2, 4), empty(2, 4), torch.empty(4), torch.empty(4)
    return empty(2, 256), *gates, 0.2, torch.empty(3, 4, 32, 32), empty(2, 1, 4, 32), index(2), True


def recurrent_update():
    q, k, v, a, b, pool = tokens(1, 4)
    args = torch.empty(4), a[0], torch.empty(4), 2.0, 20.0, q, k, v, b[0], pool, index(5)
    tree = {"intermediate_states_buffer": torch.empty(2, 2, 4, 32, 32), "retrieve_parent_token": index(5, 2)}
    return sglang.fused_sigmoid_gating_delta_rule_update, args, tree | {"cu_seqlens": index(3)}


def conv_update():
    args = empty(2, 4, 64).mT, empty(3, 64, 3), empty(64, 4)
    return sglang.causal_conv1d_update, args, {"intermediate_conv_window": empty(2, 4, 64, 3)}


def fused_kda():
    conv = empty(3, 3, 192), *(torch.empty(4, 64) for _ in range(3)), torch.empty(192)
    rest = torch.empty(2), torch.empty(64), empty(2, 64), torch.empty(32), torch.empty(3, 2, 32, 32), index(2)
    return sglang.kda_fused_decode, (empty(2, 192), empty(2, 64), empty(2, 2), *conv, *rest, 0.2, 1e-5), {}


CALLS = {
    "decode": lambda: (plait.delta_decode, tokens(2), options(out=empty(2, 4, 32))),
    "fused decode": lambda: (plait.delta_decode, tokens(2), fused(2)),
    "verify": lambda: (plait.delta_verify, tokens(2, 4), fused(2, 4)),
    "verify into drafts": lambda: (plait.delta_verify, tokens(2, 4), options(drafts=drafts(3))),
    "commit": lambda: (plait.delta_commit, (torch.empty(3, 4, 32, 32), drafts(), index(2)), {"slots": index(2)}),
    "advance": lambda: (plait.replay_advance, (ring(), index(2)), {}),
    "prefill": lambda: (plait.delta_prefill, tokens(100), options(cu_seqlens=index(3))),
    "conv": lambda: (plait.causal_conv, (empty(2, 64), empty(64, 4), None, empty(3, 64, 3)), {"slots": index(2)}),
    "norm": lambda: (plait.gated_norm, (empty(2, 4, 32), empty(2, 4, 32), empty(32)), {}),
    "residual": lambda: (plait.attn_residual, (empty(2, 64), empty(2, 4, 64), empty(64)), {"nvb": 2}),
    "separate rows": lambda: (fla.fused_attnres, (empty(64, 1), [empty(1, 2, 64) for _ in range(3)], empty(64)), {}),
    "split attention": lambda: (
        plait.attention,
        (empty(2, 1, 4, 64), empty(2, 512, 2, 64), empty(2, 512, 2, 64)),
        {"num_splits": 2, "return_lse": True},
    ),
    "fp8 attention": lambda: (
        plait.attention,
        (empty(2, 1, 4, 16), *torch.empty(2, 2, 64, 2, 16, dtype=torch.float8_e4m3fn)),
        {"qv": empty(2, 1, 4, 16), "k_scale": torch.empty(()), "v_scale": torch.empty(2)},
    ),
    "drop-in": lambda: (sglang.fused_recurrent_gated_delta_rule_packed_decode, packed_decode(), {}),
    "recurrent drop-in": recurrent_update,
    "conv drop-in": conv_update,
    "fused drop-in": fused_kda,
    "norm drop-in": lambda: (sglang.rms_norm_gated, (), {"x": empty(2, 32), "weight": empty(32), "bias": empty(32)}),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("label", CALLS)
def test_a_repeat_on_other_memory_launches_the_same(driver, label, inference):
    with torch.inference_mode(inference):
        function, args, kwargs = CALLS[label]()
        driver.warm(function, *args, **kwargs)
        driver.stream = 7
        assert driver.check(function, *elsewhere(args), **elsewhere(kwargs))


def test_rotary_append_and_attention_are_one_shortcut(driver):
    step, new = sglang.flash_attn_with_kvcache, (empty(2, 1, 2, 16), empty(2, 1, 2, 16))
    args = empty(2, 1, 4, 16), empty(4, 16, 2, 16), empty(4, 16, 2, 16), *new
    kwargs = {"rotary_cos": empty(32, 8), "rotary_sin": empty(32, 8), "cache_seqlens": index(2)}
    kwargs |= {"page_table": index(2, 2), "num_splits": 1}
    expected = driver.see(step, *args, **kwargs)
    driver.warm(step, *args, **kwargs)
    with mock.patch("plait.compat._flash.kvcache.check_paged_attention", side_effect=AssertionError("checked again")):
        actual = driver.see(step, *elsewhere(args), **elsewhere(kwargs))
    assert (expected.direct, actual.direct, len(actual.launches)) == (False, True, 3)
    assert actual[1:] == expected[1:]


@pytest.mark.parametrize("length", [512, 4096], ids=["whole", "split"])
def test_descriptors_follow_their_tensors(driver, length):
    args, kwargs = tokens(length, dim=128), options(cu_seqlens=index(3), has_state=index(2))
    with plait.use_backend("hopper"):
        driver.warm(plait.delta_prefill, *args, **kwargs)
        assert driver.check(plait.delta_prefill, *elsewhere(args), **elsewhere(kwargs))


class Cuda:
    """Stands for libcuda, and for Triton's launcher. It can only launch, with the parameters that the PTX declares."""

    def __init__(self):
        self.kernel, self.status, self.by_driver, self.by_triton = None, 0, [], []

    def launcher(self, kernel):
        kernel._init_handles()
        self.kernel, receive = kernel, lambda *arguments: self.by_triton.append(arguments)
        fields = {"launch": staticmethod(receive), "launch_cooperative_grid": False, "launch_pdl": True}
        return type("CudaLauncher", (), fields | {"__call__": staticmethod(receive)})()

    def formats(self):
        kinds = re.findall(r"\.param \.(\w+) .*_param_\d+", self.kernel.asm["ptx"])
        return [{"u64": "q", "u32": "i", "f32": "f"}[kind] for kind in kinds]

    def cuLaunchKernelEx(self, config, function, table, extra):
        *sizes, stream, attributes, count = struct.unpack_from("7IPPI", config._obj)
        values = [
            struct.unpack_from(kind, ctypes.string_at(place, 8))[0]
            for kind, place in zip(self.formats(), table._obj, strict=True)
        ]
        self.by_driver.append((sizes, stream, count, struct.unpack("i4xi", ctypes.string_at(attributes, 12)), values))
        return self.status


@pytest.fixture
def cuda(driver, monkeypatch):
    library = Cuda()
    monkeypatch.setattr(staged, "_driver", lambda: library)
    with mock.patch.object(triton.compiler.CompiledKernel, "run", property(library.launcher)):
        yield library


@pytest.mark.parametrize("label", ["fused decode", "verify into drafts", "recurrent drop-in"])
def test_the_driver_gets_what_triton_would_give_it(driver, cuda, label):
    function, args, kwargs = CALLS[label]()
    driver.warm(function, *args, **kwargs)
    args, kwargs, driver.stream = elsewhere(args), elsewhere(kwargs), 7
    cuda.by_triton.clear()
    function(*args, **kwargs)
    assert not cuda.by_triton
    cuda.status = 201  # no context, so the same launch goes to Triton
    function(*args, **kwargs)

    head, metadata = cuda.by_triton[0], cuda.kernel.metadata
    kinds = leaves(tuple(cuda.kernel.src.signature.values()))
    given = zip(kinds, leaves(head[-len(cuda.kernel.src.signature) :]), strict=True)
    values = [ctypes.c_float(x).value if kind == "fp32" else x for kind, x in given if kind != "constexpr"]
    sizes = [*head[:3], 32 * metadata.num_warps, 1, 1, metadata.shared]
    assert cuda.by_driver[-1] == (sizes, 7, 1, (6, 1), [*values, 0, 0])


def test_parameters_that_are_not_as_expected_are_left_to_triton(driver, cuda, monkeypatch):
    monkeypatch.setattr(staged, "_HIDDEN_ADDRESSES", 1)
    function, args, kwargs = CALLS["norm"]()
    driver.warm(function, *args, **kwargs)
    assert (len(cuda.by_triton), len(cuda.by_driver)) == (3, 0)


def test_threads_do_not_share_their_parameters(cuda):
    cuda.formats = lambda: ["q", "i"]
    launch = staged.Staged(1, bytes(32), [None, struct.pack("i", 5)])
    attribute = ctypes.create_string_buffer(72)
    launch.fill(1, ctypes.addressof(attribute), 0, 16)
    thread = threading.Thread(target=lambda: launch.fill(2, ctypes.addressof(attribute), 0, 32))
    thread.start()
    thread.join()
    launch.launch()
    assert [(stream, values) for _, stream, _, _, values in cuda.by_driver] == [(1, [16, 5])]


@pytest.fixture
def norm(driver):
    """Arguments that have a shortcut."""
    args = empty(4, 32), empty(4, 32), empty(32)
    driver.warm(plait.gated_norm, *args, eps=0.0, out=empty(4, 32))
    return args


@pytest.mark.parametrize(
    "change",
    [
        {"z": empty(4, 64)[:, :32]},
        {"z": empty(4, 32, dtype=torch.float16)},
        {"z": empty(129)[1:].view(4, 32)},
        {"eps": 1e-5},
        {"eps": -0.0},
        {"activation": "sigmoid"},
        {"out": None},
    ],
    ids=["strides", "dtype", "alignment", "scalar", "sign of zero", "keyword", "none"],
)
def test_a_call_that_differs_gets_a_shortcut_of_its_own(driver, norm, change):
    x, z, weight = norm
    usual = {"eps": 0.0, "out": empty(4, 32)}
    kwargs = usual | change
    args = x, kwargs.pop("z", z), weight
    assert [driver.check(plait.gated_norm, *args, **kwargs) for _ in range(3)] == [False, False, True]
    assert driver.check(plait.gated_norm, *norm, **usual)


def test_what_shared_memory_when_taped_need_not_later(driver):
    x, z, weight = empty(4, 32), empty(4, 32), empty(32)
    for same in (x, x.view(4, 32)):
        driver.warm(plait.gated_norm, x, z, weight, out=same)
        assert not driver.check(plait.gated_norm, x, z, weight, out=empty(4, 32))
        shortcut.forget_shortcuts()


def test_overlaps_are_still_refused(driver, norm):
    for out in (norm[1], norm[1].view(4, 32)):
        with pytest.raises(plait.InputError, match="out is written, but overlaps z"):
            plait.gated_norm(*norm, eps=0.0, out=out)


def test_an_overlap_with_a_part_of_an_argument_is_still_refused(driver):
    mixed, *middle, out, slots, normalize = packed_decode()
    function = sglang.fused_recurrent_gated_delta_rule_packed_decode
    driver.warm(function, mixed, *middle, out, slots, normalize)
    with pytest.raises(plait.InputError, match="overlaps k"):
        function(mixed, *middle, mixed.flatten()[64:320].view(out.shape), slots, normalize)


def test_equal_values_of_other_types_are_still_refused(driver):
    function, args, _ = CALLS["residual"]()
    driver.warm(function, *args, nvb=1)
    for nvb in (1.0, True):
        with pytest.raises(plait.InputError, match="nvb must be an int"):
            function(*args, nvb=nvb)
    args, kwargs = tokens(2), options()
    driver.warm(plait.delta_decode, *args, **kwargs)
    with pytest.raises(plait.InputError, match=r"gate must be a plait\.Gate"):
        plait.delta_decode(*args, **kwargs | {"gate": tuple(kwargs["gate"])})


def test_a_gradient_is_still_refused(driver):
    args = empty(4, 32), empty(4, 32), torch.nn.Parameter(empty(32))
    with torch.no_grad():
        driver.warm(plait.gated_norm, *args)
    with pytest.raises(plait.InputError, match="needs a gradient"):
        plait.gated_norm(*args)


def repeat(driver, norm):
    return driver.see(plait.gated_norm, *norm, eps=0.0, out=empty(4, 32))


@pytest.mark.parametrize("name", ["PLAIT_CHECK", "PLAIT_BATCH_INVARIANT", "PLAIT_BACKEND"])
def test_variables_are_read_at_every_call(driver, norm, monkeypatch, name):
    monkeypatch.setenv(name, "triton")
    assert not repeat(driver, norm).direct


def test_so_are_the_context_managers(driver, norm):
    with plait.batch_invariant():
        assert not repeat(driver, norm).direct
    with plait.use_backend("torch"):
        assert not repeat(driver, norm).launches
    assert repeat(driver, norm).launches


def test_another_thread_has_its_own_settings(driver, norm):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(repeat(driver, norm)))
    thread.start()
    thread.join()
    assert not seen[0].launches  # no backend is forced there, so CPU tensors get torch


def test_choices_are_recorded(driver, norm):
    with op.record_choices() as choices:
        assert repeat(driver, norm).direct
    assert choices == [op.Choice("gated_norm", "triton", {})]


def test_another_current_device_is_left_to_triton(driver):
    stand_in, args = triton.runtime.driver.active, (empty(4, 32), empty(4, 32), empty(32))
    stand_in.get_current_device = mock.Mock(return_value="sm90")
    driver.warm(plait.gated_norm, *args)
    stand_in.get_current_device.return_value = "a second sm90"
    assert not driver.see(plait.gated_norm, *args).direct


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_launch_hooks_are_left_to_triton(driver, norm, monkeypatch, name):
    monkeypatch.setattr(getattr(triton.knobs.runtime, name), "calls", [print])
    assert not any(repeat(driver, norm).direct for _ in range(5))


def test_modes_see_every_call(driver, norm):
    with OpCalls() as recorder:
        for _ in range(5):
            repeat(driver, norm)
    assert len(recorder.calls) == 5
    with BaseTorchFunctionMode():
        assert not any(repeat(driver, norm).direct for _ in range(5))


def test_subclasses_and_fake_tensors_take_the_ordinary_path(driver, norm):
    class Marked(torch.Tensor): ...

    x, *rest = norm
    assert not any(repeat(driver, (x.as_subclass(Marked), *rest)).direct for _ in range(5))
    driver.received.clear()
    with FakeTensorMode() as mode:
        plait.gated_norm(*map(mode.from_tensor, norm), eps=0.0, out=empty(4, 32))
    assert not driver.received


def test_functorch_takes_the_ordinary_path(driver, norm):
    def step(x):
        assert not any(repeat(driver, norm).direct for _ in range(5))
        return x

    torch.vmap(step)(torch.zeros(2))


def test_compile_sees_the_op(driver, norm):
    graphs = []
    compiled = torch.compile(plait.gated_norm, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(*norm, eps=0.0, out=empty(4, 32))
    assert "plait.gated_norm" in graphs[0].code


def test_functions_do_not_share_a_limit_on_compilations(driver):
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for label in ("norm", "conv"):
            function, args, kwargs = CALLS[label]()
            torch.compile(function, fullgraph=True, backend="eager")(*args, **kwargs)
            assert driver.compiled.pop()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x.zero_(),
        lambda x: x.clone(),
        lambda x: x.T.contiguous().T,
        lambda x: x.tolist() and x,
        lambda x: torch.zeros(4, 32, dtype=x.dtype),
        lambda x, kept=empty(4, 32): kept,  # noqa: B008
    ],
    ids=["fill", "clone", "copying view", "read", "zeros", "foreign tensor"],
)
def test_a_call_that_does_more_than_launch_is_never_repeated(driver, prepare):
    args = empty(4, 32), empty(4, 32), empty(32)
    driver.warm(shortcut.shortcut(lambda x, *rest: bare_norm(x.T.T, *rest)), *args)
    function = shortcut.shortcut(lambda x, *rest: bare_norm(prepare(x), *rest))
    assert not any(driver.see(function, *args).direct for _ in range(5))


def test_nor_is_one_whose_backend_copies(driver):
    args, kwargs = tokens(100), options(cu_seqlens=index(3), out=empty(100, 4, 33)[..., :32])
    assert not any(driver.see(plait.delta_prefill, *args, **kwargs).direct for _ in range(5))


def test_nor_one_that_runs_an_op_on_torch(driver):
    @shortcut.shortcut
    def twice(*args):
        with plait.use_backend("torch"):
            bare_norm(*args)
        return bare_norm(*args)

    assert not any(driver.see(twice, empty(4, 32), empty(4, 32), empty(32)).direct for _ in range(5))


def test_nor_one_that_checks_values(driver, monkeypatch):
    monkeypatch.setattr(op, "reads_values", lambda device: True)
    kwargs = options(slots=torch.tensor([0, 1]))
    assert not any(driver.see(plait.delta_decode, *tokens(2), **kwargs).direct for _ in range(5))


def test_a_capture_before_the_trial_does_not_settle_the_backend(driver, monkeypatch):
    monkeypatch.setattr(op, "forced_backend", lambda: None)
    why_not = op.Op._why_not  # which would keep CPU tensors from triton
    monkeypatch.setattr(
        op.Op, "_why_not", lambda self, name, *rest: why_not(self, name, *rest) if name == "hopper" else None
    )
    monkeypatch.setattr(op, "_is_capturing", lambda device: True)
    monkeypatch.setattr(op, "_warn_once", lambda message: None)
    args, kwargs = tokens(512, dim=128), options(cu_seqlens=index(3))
    with mock.patch.object(op, "untested_triton", return_value="9.9"):
        assert not any(driver.see(plait.delta_prefill, *args, **kwargs).direct for _ in range(3))


def test_no_tensor_is_kept_alive(driver):
    args, kwargs = tokens(512, dim=128), options(cu_seqlens=index(3), has_state=index(2))
    with plait.use_backend("hopper"):
        driver.warm(plait.delta_prefill, *args, **kwargs)
    storages = [weakref.ref(x.untyped_storage()) for x in tensors_of(args, kwargs)]
    assert all(storage() is not None for storage in storages)
    del args, kwargs
    gc.collect()
    assert all(storage() is None for storage in storages)


def test_old_shapes_are_forgotten(driver, monkeypatch):
    monkeypatch.setattr(shortcut, "_OUTLINES", 2)
    shortcut.forget_shortcuts()
    calls = [(empty(rows, 32), empty(rows, 32), empty(32)) for rows in (1, 2, 3)]
    for args in calls:
        driver.warm(plait.gated_norm, *args)
    assert [driver.see(plait.gated_norm, *args).direct for args in reversed(calls)] == [True, True, False]
