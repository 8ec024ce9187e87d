"""Runs some of a case's requests as a batch of their own."""

from tests.layouts import same_bits
from tests.softmax.cases import check, run
from tests.support import boundaries


def some_requests(case, requests):
    """A packed or paged batch of only these requests. Its page table is no wider than they need."""

    def gather(cu_seqlens, *names):
        spans = [range(*case[cu_seqlens][request : request + 2].tolist()) for request in requests]
        rows = [row for span in spans for row in span]
        return {name: case[name][rows] for name in names} | {cu_seqlens: boundaries(map(len, spans))}

    case = case | gather("cu_seqlens_q", *{"q", "qv"} & set(case))
    if "page_table" not in case:
        return case | gather("cu_seqlens_k", "k", "v")
    lengths = case["cache_seqlens"][requests]
    table = case["page_table"][requests, : -(-int(lengths.max()) // case["k_cache"].shape[1])]
    return case | {"page_table": table, "cache_seqlens": lengths}


def by_request(case, result):
    lengths = case["cu_seqlens_q"].diff().tolist()
    return list(zip(result[0].split(lengths), result[1].split(lengths, dim=1), strict=True))


def check_any_batch(case, batches):
    expected = by_request(case, check(case))
    for requests in batches:
        batch = some_requests(case, requests)
        for request, (out, lse) in zip(requests, by_request(batch, run(batch)), strict=True):
            assert same_bits(out, expected[request][0]), f"the output of {request} differs in {requests}"
            assert same_bits(lse, expected[request][1]), f"the lse of {request} differs in {requests}"
