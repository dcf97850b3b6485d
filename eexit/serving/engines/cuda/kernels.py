"""Triton kernels. Each row of a batch names the slot that holds its state; a negative slot is padding."""

import triton
import triton.language as tl

# mypy: disable-error-code="no-untyped-def"


RUN_ON, STOP, NOT_FINITE, VERDICTS = (tl.constexpr(code) for code in range(4))
"""A flag is its row's ticket times `VERDICTS`, plus one of the first three."""

TEMPERATURE, OFFSET, SMALLEST, LARGEST, SENDS_LOGITS, SEARCH_STEP, ORIGINS = (
    tl.constexpr(column) for column in range(7)
)
"""An exit's float64 table: six settings, then the origins, levels and slopes of its map's pieces."""
PIECES = tl.constexpr(512)


@triton.jit
def linear(
    features, weight, bias, labels, real, WIDTH: tl.constexpr, LABELS: tl.constexpr, STEP: tl.constexpr
):
    products = tl.zeros((LABELS, STEP), tl.float32)
    for start in range(0, WIDTH, STEP):
        columns = start + tl.arange(0, STEP)
        inside = columns < WIDTH
        tile = weight + labels[:, None] * WIDTH + columns[None, :]
        values = tl.load(features + columns, inside, other=0.0)
        products += tl.load(tile, real[:, None] & inside[None, :], other=0.0) * values[None, :]
    return tl.sum(products, 1) + tl.load(bias + labels, real, other=0.0)


@triton.jit
def score(logits, real, table, LABELS: tl.constexpr):
    """`Scoring.at_exit` for the log loss, in float64."""
    tempered = tl.where(real, logits.to(tl.float64) / tl.load(table + TEMPERATURE), -float("inf"))
    shifted = tempered - tl.max(tempered, 0)
    loss = tl.where(real, tl.log(tl.sum(tl.exp(shifted), 0)) - shifted, 0.0)

    origins = table + ORIGINS
    piece = tl.zeros((LABELS,), tl.int32)
    step = tl.load(table + SEARCH_STEP).to(tl.int32)
    while step > 0:
        piece = tl.where(tl.load(origins + piece + step) <= loss, piece + step, piece)
        step = step // 2
    found = origins + piece
    mapped = tl.load(found + PIECES) + tl.load(found + 2 * PIECES) * (loss - tl.load(found))
    return mapped - tl.load(table + OFFSET)


@triton.jit
def exit_test(
    slots,
    tickets,
    inputs,
    weight,
    bias,
    table,
    limits,
    last_logits,
    path_scores,
    running,
    sent_logits,
    sent_scores,
    flags,
    N_LABELS: tl.constexpr,
    LABELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    SHARE: tl.constexpr,
    FIRST: tl.constexpr,
    TESTED: tl.constexpr,
):
    """One program a row: output layer, score, running maximum and set test.

    `inputs` are features [rows, WIDTH], or logits if WIDTH is 0. SHARE is that of the previous exit's logits.
    The last three buffers are in pinned host memory.
    """
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot >= 0:
        labels = tl.arange(0, LABELS)
        real = labels < N_LABELS
        own = slot * N_LABELS + labels
        if WIDTH > 0:
            logits = linear(inputs + row * WIDTH, weight, bias, labels, real, WIDTH, LABELS, STEP)
        else:
            logits = tl.load(inputs + row * N_LABELS + labels, real, other=0.0)
        if SHARE > 0:
            logits += SHARE * tl.load(last_logits + own, real, other=0.0)
        if TESTED:
            path_score = score(logits, real, table, LABELS)
            if not FIRST:
                path_score = tl.maximum(path_score, tl.load(path_scores + own, real, other=0.0))
        # With few labels several threads hold each one, and all must read its state before one writes it.
        tl.debug_barrier()
        tl.store(last_logits + own, logits, real)
        if TESTED:
            members = real & (path_score <= tl.load(limits + labels, real, other=0.0))
            size = tl.sum(members.to(tl.int32), 0).to(tl.float64)
            stops = (size >= tl.load(table + SMALLEST)) & (size <= tl.load(table + LARGEST))
            finite = tl.sum((real & (tl.abs(logits) < float("inf"))).to(tl.int32), 0) == N_LABELS
            verdict = tl.where(finite, tl.where(stops, STOP, RUN_ON), NOT_FINITE)
            tl.store(path_scores + own, path_score, real)
            tl.store(running + slot, (verdict == RUN_ON).to(tl.int8))
            if stops:
                tl.store(sent_scores + own, path_score, real)
            if stops | (tl.load(table + SENDS_LOGITS) > 0):
                tl.store(sent_logits + own, logits, real)
            # The host reads those two as soon as it sees the flag, so they must reach it first.
            tl.debug_barrier()
            flag = tl.load(tickets + row) * VERDICTS + verdict
            tl.atomic_xchg(flags + slot, flag, sem="release", scope="sys")


@triton.jit
def send_values(slots, values, sent):
    """One program a row: write its one value to its slot of `sent`, which is in pinned host memory."""
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot >= 0:
        tl.store(sent + slot, tl.load(values + row))


@triton.jit
def move_rows(
    batch, pool, slots, lengths, size, slot_size, token_size, TO_BANK: tl.constexpr, BLOCK: tl.constexpr
):
    """Copy the real tokens of rows between `batch` [rows, size] and their slots. Padding arrives as zeros."""
    row = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + row)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = places < tl.where(slot >= 0, tl.load(lengths + row) * token_size, 0)
    in_batch, in_bank = batch + row * size + places, pool + slot * slot_size + places
    if TO_BANK:
        tl.store(in_bank, tl.load(in_batch, real), real)
    else:
        tl.store(in_batch, tl.load(in_bank, real, other=0.0), places < size)
