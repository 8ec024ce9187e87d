"""Reads a batch's requests on the host, for the full checks and the `torch` backend."""

from typing import NamedTuple

from torch import Tensor

from plait.core.ragged import Span, read_spans
from plait.delta.calls import CommitCall, ConvCall, CursorCall, DecodeCall, PrefillCall, VerifyCall, chunk_count

RingCall = DecodeCall | VerifyCall | CommitCall | CursorCall


class Request(NamedTuple):
    """Request `number` of its batch. Its tokens are `x[row, start : start + length]`."""

    number: int
    row: int
    start: int
    length: int
    slot: int | None  # None for padding, and without a pool
    resumes: bool  # it starts from its slot's contents, not from zero
    skipped: bool  # padding that outputs zeros

    @property
    def chunks(self) -> int:
        return chunk_count(self.length)


def _read(
    spans: list[Span], call: PrefillCall | ConvCall | RingCall, has_state: Tensor | None, skip_padding: bool = True
) -> list[Request]:
    slots = range(len(spans)) if call.slots is None else call.slots.tolist()
    flags = [True] * len(spans) if has_state is None else has_state.tolist()
    has_pool, requests = isinstance(call, CursorCall) or call.state is not None, []
    for number, ((row, start, end), slot, flag) in enumerate(zip(spans, slots, flags, strict=True)):
        padding = slot < 0 or slot == call.pad_slot
        pooled = has_pool and not padding
        resumes, skipped = pooled and bool(flag), padding and skip_padding
        requests.append(Request(number, row, start, end - start, slot if pooled else None, resumes, skipped))
    return requests


def prefill_requests(call: PrefillCall) -> list[Request]:
    spans = read_spans("delta_prefill", "cu_seqlens", call.cu_seqlens, call.q)
    return _read(spans, call, call.has_state, skip_padding=not call.compute_padding)


def decode_requests(call: DecodeCall) -> list[Request]:
    return _read([Span(row, 0, 1) for row in range(len(call.q))], call, None)


def verify_requests(call: VerifyCall) -> list[Request]:
    return _read(read_spans("delta_verify", "cu_seqlens", call.cu_seqlens, call.q), call, None)


def slot_requests(call: CommitCall | CursorCall) -> list[Request]:
    """Those of a call that has no tokens."""
    return _read([Span(row, 0, 0) for row in range(call.requests)], call, None)


def cursor_place(call: RingCall, request: Request) -> int:
    """The request's index in `ring_cursor`. It must not be padding."""
    return request.number if call.ring_per_request or request.slot is None else request.slot


def conv_requests(call: ConvCall) -> list[Request]:
    return _read(read_spans("causal_conv", "cu_seqlens", call.cu_seqlens, call.x), call, call.has_state)
