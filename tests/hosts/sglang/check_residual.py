import pytest
from sglang.srt.layers.attn_residual import AttnResidual, aggregate_stream

from tests.hosts.sglang.comparing import assert_same, in_graph, on_plait, on_sglang
from tests.hosts.sglang.host import DTYPE
from tests.hosts.sglang.residuals import modules_of
from tests.support import DEVICE, randn

HIDDEN = 7168 if DEVICE == "cuda" else 2048
OP = "attn_residual"


@pytest.mark.parametrize("rows", [None, slice(1, 3)], ids=["all", "shard"])
def test_a_forward_pass_takes_one_launch_for_each_read(rows):
    modules, outputs = modules_of(HIDDEN), randn(4, 2, HIDDEN, dtype=DTYPE)
    before = outputs.clone()

    def forward():
        residual, results, prefix = AttnResidual(outputs.new_empty(3 if rows else 2, HIDDEN), 2), {}, None
        for read, (hidden, write) in enumerate(zip(outputs, (True, False, True, False), strict=True)):
            results[f"out {read}"], results[f"prefix {read}"] = residual.forward(hidden, prefix, *modules, rows, write)
            prefix = None if write else results[f"prefix {read}"]
        assert (residual.num_valid_blocks, residual.written_on_slice) == (2, rows is not None)
        return results | {"bank": residual.block_residual[rows or slice(None)], "inputs": outputs}

    assert_same(on_plait(in_graph(forward), *[OP] * 4), on_sglang(forward) | {"inputs": before})


def test_the_stream_for_a_draft_model():
    arguments = randn(2, HIDDEN, dtype=DTYPE), randn(2, 3, HIDDEN, dtype=DTYPE), 2, *modules_of(HIDDEN)[:2]
    out = on_plait(lambda: aggregate_stream(*arguments), OP)
    assert_same({"out": out}, {"out": on_sglang(lambda: aggregate_stream(*arguments))})


def test_a_norm_that_does_more_is_still_called():
    projection, score_norm, out_norm = modules_of(HIDDEN)
    out_norm.variance_size_override = 8
    hidden, bank = randn(2, HIDDEN, dtype=DTYPE), randn(2, 2, HIDDEN, dtype=DTYPE)

    def read():
        return {"out": AttnResidual(hidden, 3, bank).forward(hidden, None, projection, score_norm, out_norm)[0]}

    assert_same(on_plait(read, OP), on_sglang(read))


def test_stale_rows_are_still_an_error():
    hidden = randn(2, HIDDEN, dtype=DTYPE)
    residual = AttnResidual(hidden, 2)
    residual.write(hidden[:1], slice(0, 1))
    with pytest.raises(RuntimeError, match="stale"):
        residual.forward(hidden, None, *modules_of(HIDDEN))
