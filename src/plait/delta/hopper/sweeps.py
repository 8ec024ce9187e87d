"""The two ways in which a step goes over the tiles of one head: it updates them, or with a ring only reads them.

`stream` is (the stages, the pointer to the block's first state, this head's first tile). Vectors lie in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.delta.hopper.records import piece
from plait.delta.hopper.tiles import add_records, for_reading, store_tile, take_tile


@gluon.jit
def read_tiles(stream: gl.tuple, vectors: gl.tuple, sums: gl.tuple, ALL_TILES: gl.constexpr) -> None:
    """Leaves S (reach * k) and S (reach * q) in `sums`."""
    stages, first, first_tile = stream
    shared_q, shared_k, shared_reach = vectors
    recalled, answers = sums
    LAYOUT: gl.constexpr = for_reading(stages.dtype, gl.num_warps())
    BV: gl.constexpr = stages.shape[1]
    reach = shared_reach.load(LAYOUT)
    far_q, far_k = reach * shared_q.load(LAYOUT), reach * shared_k.load(LAYOUT)
    for tile in range(answers.numel // BV):
        state = take_tile(stages, first, first_tile + tile, ALL_TILES, LAYOUT)
        piece(recalled, BV, tile).store(gl.sum(state * far_k, 1))
        piece(answers, BV, tile).store(gl.sum(state * far_q, 1))


@gluon.jit
def update_tiles(stream: gl.tuple, token: gl.tuple, records: gl.tuple, sums: gl.tuple, ALL_TILES: gl.constexpr) -> None:
    """Leaves d and S (reach * q) in `sums`. `records` is empty or (D, W, live). q, k and reach are in registers."""
    stages, first, first_tile = stream
    updates, answers = sums
    query, key, k_factor, reach, beta, targets = token
    LAYOUT: gl.constexpr = key.type.layout
    BV: gl.constexpr = stages.shape[1]
    for tile in range(answers.numel // BV):
        state = take_tile(stages, first, first_tile + tile, ALL_TILES, LAYOUT) * reach
        target = piece(targets, BV, tile).load(gl.SliceLayout(1, LAYOUT))
        update = beta * (target - k_factor * gl.sum(state * key, 1))
        piece(updates, BV, tile).store(update)
        piece(answers, BV, tile).store(gl.sum(state * query, 1))
        state += (k_factor * update)[:, None] * key
        if len(records):
            state = add_records(state, records[0], records[1], records[2], tile)
        store_tile(first, first_tile + tile, state)
