"""The kernels compile for GPUs that are not here."""

import json
import os
import re
import subprocess
import sys

import pytest
import triton

from tests.core.offline import TARGETS
from tests.core.offline_gluon import read_log
from tests.core.pipelines import overwrites_an_operand
from tests.core.prologue import races_to_specialise
from tests.core.spills import SPILLS
from tests.processes import ROOT, python
from tests.support import needs_package_index

# For tests that read no machine code. ptxas takes half as long again at -O0.
QUICK = {"PTXAS_OPTIONS": "-O1", "TRITON_DISABLE_LINE_INFO": "1"}
# Each target takes minutes, so it is compiled with one version of Triton: the installed one, unless it is named here.
LATER_TARGETS = {"triton==3.8.*": "sm90", "triton": "sm100"}


def offline(*arguments, module="offline", **overrides):
    return json.loads(python("-m", f"tests.core.{module}", *arguments, **overrides).stdout)


def kernels_in(folder):
    sources = (path.read_text() for path in ROOT.glob(f"src/plait/*/{folder}/*.py"))
    return {name for source in sources for name in re.findall(r"^@kernel\ndef (\w+)", source, re.MULTILINE)}


def check_compiles(target, **overrides):
    used = offline(target, **QUICK, **overrides)
    assert {name for case in used.values() for name in case} >= kernels_in("portable") != set()
    assert 0 < max(kernel["shared"] for case in used.values() for kernel in case.values()) <= TARGETS[target][1]
    assert not {label: name for label, case in used.items() for name in case if case[name]["races"]}
    for label in ("paged prefill", "paged decode", "decode 128"):
        assert used[label]["flash_kernel"]["narrow loads"] < 8, f"{label} loads its keys one element at a time"


@pytest.mark.parametrize("target", [target for target in TARGETS if target not in LATER_TARGETS.values()])
def test_every_kernel_compiles_within_shared_memory(target):
    check_compiles(target)


@pytest.fixture(scope="module", params=LATER_TARGETS, ids=["3.8", "newest"])
def requirement(request):
    return request.param


@pytest.fixture(scope="module")
def later_triton(requirement, tmp_path_factory):
    """The folder that it is installed in."""
    folder = str(tmp_path_factory.mktemp("triton"))
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, requirement], check=True)
    return folder


@needs_package_index
def test_later_versions_of_triton_compile_them_too(requirement, later_triton):
    check_compiles(LATER_TARGETS[requirement], PYTHONPATH=later_triton)


@needs_package_index
def test_later_versions_of_triton_interpret_them(later_triton):
    """Without a GPU, the suite runs in the interpreter of whichever Triton came with PyTorch."""
    samples = [
        "tests/delta/test_verify.py::test_packed_with_a_batch_axis[triton]",
        "tests/delta/test_invariance.py::test_prefill_alone_and_in_any_batch[triton-kda]",
    ]
    settings = os.environ | {"PYTHONPATH": later_triton, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", *samples]
    process = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert f"{len(samples)} passed" in process.stdout, process.stdout


def check_gluon(later, **overrides):
    used = offline(module="offline_gluon", **overrides)
    compiled = [kernel for case in used.values() for kernel in case]
    assert {kernel["name"] for kernel in compiled} >= kernels_in("hopper") != set()
    assert not {label: remarks for label, case in used.items() for kernel in case if (remarks := kernel["serialised"])}
    assert not {label: kernel["name"] for label, case in used.items() for kernel in case if kernel["races"]}
    spilled = {label: [kernel["spilled"] for kernel in case] for label, case in used.items()}
    allowed = {label: columns[later] for label, columns in SPILLS.items()}
    within = (x <= limit for label in spilled for x, limit in zip(spilled[label], allowed[label], strict=True))
    assert all(within), f"the kernels spill {spilled}, which is more than tests/core/spills.py records"


def test_gluon_kernels_neither_serialise_nor_spill_more():
    check_gluon(later=not triton.__version__.startswith("3.6."))


@needs_package_index
def test_gluon_kernels_on_later_versions_of_triton(later_triton):
    check_gluon(later=True, PYTHONPATH=later_triton)


@pytest.mark.parametrize(
    ("between", "races"), [("", True), ("bar.sync 0, 128;", False), ("@%p1 bra $L__BB0_1;\nbar.sync 0, 128;", True)]
)
def test_a_race_before_the_partitions_is_found(between, races):
    ptx = f"ld.shared.b32 %r1, [%r2];\n{between}\n$L__BB0_1:\nst.shared.b32 [%r2], %r1;\nbarrier.sync 1;\nret;"
    assert races_to_specialise(ptx) == races


@pytest.mark.parametrize(("buffers", "pending", "races"), [(1, 1, True), (2, 1, False), (1, 0, False)])
def test_a_copy_over_a_running_products_operand_is_found(buffers, pending, races):
    ttgir = f"""
        %tiles = ttg.local_alloc : () -> !ttg.memdesc<{buffers}x64x64xf16>
        %first = ttg.memdesc_index %tiles[%zero]
        %0 = ttg.async_copy_global_to_local %cells, %first
        %tile = ttg.memdesc_index %tiles[%step]
        %1 = ttng.warp_group_dot %a, %tile, %total {{isAsync = true}}
        %2 = ttng.warp_group_dot_wait %1 {{pendings = {pending} : i32}}
        %next = ttg.memdesc_index %tiles[%later]
        %3 = ttg.async_copy_global_to_local %cells, %next
    """
    assert overwrites_an_operand(ttgir) == races


def test_the_assemblers_log_is_understood():
    remark = (
        "ptxas info    : (C7512) Potential Performance Loss: wgmma.mma_async instructions are serialized due to "
        "insufficient register resources for the function 'fused_kernel'"
    )
    log = f"{remark}\n    96 bytes stack frame, 152 bytes spill stores, 160 bytes spill loads"
    assert read_log(log) == {"spilled": 152, "serialised": [remark]}


@pytest.mark.parametrize(("module", "target"), [("offline", ["sm90"]), ("offline_gluon", [])], ids=["triton", "gluon"])
def test_new_lengths_and_batch_sizes_compile_nothing(module, target):
    report = offline(*target, "--warm-up", module=module)
    assert report["launches"] > 32
    assert report["new"] == []
