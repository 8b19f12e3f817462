from dataclasses import replace

import pytest
import torch
from torch.nn.functional import rms_norm

from shoal.kernels.batch import Addend
from tests.kernels.support import (
    SIGMOID,
    SOFTMAX,
    assert_near,
    batch_of,
    counters,
    cuda,
    randn,
    reference,
    router_logits,
)


@pytest.mark.parametrize("width", [128, 576])
@pytest.mark.parametrize("kind", ["nothing", "slabs", "experts"])
def test_parts_are_added_to_the_stream_and_the_sum_is_normalised(width, kind):
    stream, parts, topk_weights, gain = (
        randn(3, width),
        randn(3, 5, width),
        randn(3, 5),
        randn(width),
    )
    stream[1, 3], gain[3] = 1e6, 1e5
    addend, total = {
        "nothing": (None, stream),
        "slabs": (Addend(parts), stream + parts.sum(1)),
        "experts": (
            Addend(parts, topk_weights),
            stream + torch.einsum("rpw,rp->rw", parts, topk_weights),
        ),
    }[kind]
    for ops in (reference, cuda):
        summed, normed = ops.add_norm(stream, addend, gain, 1e-6, counters())
        assert_near(summed, total, 1e-6)
        assert_near(normed.values(), rms_norm(total, [width], gain, 1e-6), 1e-3)


def test_parts_are_totalled_for_another_rank_to_add():
    parts, topk_weights = randn(3, 5, 576), randn(3, 5)
    for ops in (reference, cuda):
        assert_near(ops.total(Addend(parts)), parts.sum(1), 1e-6)
        assert_near(
            ops.total(Addend(parts, topk_weights)),
            torch.einsum("rpw,rp->rw", parts, topk_weights),
            1e-6,
        )


def test_a_dead_rows_unwritten_experts_add_nothing():
    stream, parts = randn(1, 128), randn(1, 3, 128) * torch.nan
    for ops in (reference, cuda):
        summed, _ = ops.add_norm(stream, Addend(parts, 0 * randn(1, 3)), randn(128), 0, counters())
        assert torch.equal(summed, stream)


@pytest.mark.parametrize("rows", [2, 129])
def test_pieces_are_normalised_one_by_one_and_joined(rows):
    pieces, gains, parts = list(randn(3, rows, 96)), randn(3, 96), randn(2, 4, 96)
    normed = torch.cat([rms_norm(p, [96], g, 1e-6) for p, g in zip(pieces, gains, strict=True)], 1)
    for ops in (reference, cuda):
        assert_near(ops.join(pieces, gains, 1e-6, counters()).values(), normed, 1e-3)
        assert_near(ops.join(pieces, None, 1e-6, counters()).values(), torch.cat(pieces, 1), 1e-3)
        for each, gain in zip(ops.norms(pieces[1], gains, 1e-6, counters()), gains, strict=True):
            assert_near(each.values(), rms_norm(pieces[1], [96], gain, 1e-6), 1e-3)
        expected = rms_norm(parts.sum(1), [96], gains[0], 1e-6)
        assert_near(ops.norm(parts, gains[0], 1e-6), expected, 1e-5)


@pytest.mark.parametrize(
    ("experts", "top_k", "router", "shared"),
    [
        (256, 8, SIGMOID, True),
        (14, 10, SIGMOID, True),
        (32, 8, SOFTMAX, False),
        (70, 1, replace(SOFTMAX, normalised=False), False),
    ],
)
def test_routing_matches_its_reference_and_lists_each_live_pair_once(
    experts, top_k, router, shared
):
    batch, logits = batch_of((0, 5, 10), dead=2), randn(12, 2, experts)
    bias = randn(experts) - 1  # some keys are negative
    routing = cuda.route(router_logits(logits, bias, top_k, 2.5, router, shared), batch)
    expected = reference.route(router_logits(logits, bias, top_k, 2.5, router, shared), batch)
    assert torch.equal(routing.ids, expected.ids)
    torch.testing.assert_close(routing.topk_weights, expected.topk_weights)

    size, items, members, counts = routing.work
    served = [
        (pair, expert)
        for expert, first in (items[items[:, 0] > 0] - items.new_tensor([1, 0])).tolist()
        for pair in members[expert, first : min(first + size, counts[expert])].tolist()
    ]
    assert sorted(served) == list(enumerate(expected.ids[:10].flatten().tolist()))


def test_tied_experts_go_to_the_lower_number():
    logits, batch = 0 * randn(1, 1, 16), batch_of((0, 0, 1))
    for ops in (reference, cuda):
        assert ops.route(router_logits(logits, logits[0, 0], 3, 1.0), batch).ids.tolist() == [
            [0, 1, 2, 16]
        ]


def test_a_large_rounds_items_are_packed_and_list_each_pair_once():
    scores, batch = router_logits(randn(128, 1, 3), 0 * randn(3), 2, 1.0), batch_of((0, 0, 128))
    ids, _, _, (size, items, members, counts) = cuda.route(scores, batch)
    assert len(items) < ids.numel()
    served = [
        (pair, expert - 1)
        for expert, first in items.tolist()
        for pair in members[expert - 1, first : min(first + size, counts[expert - 1])].tolist()
        if expert
    ]
    assert sorted(served) == list(enumerate(reference.route(scores, batch).ids.flatten().tolist()))
