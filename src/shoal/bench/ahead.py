"""Lets rounds with replayed drafts be launched ahead, as rounds with a drafter's own are.

Such a round takes its drafts on the device. So the replayed ones wait in a table that has a row for
each position, and a lookup there puts them in the place of the drafter's.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from shoal.core import DraftBlock, Request
from shoal.engine.engine import Engine
from shoal.kernels.batch import Batch
from shoal.kernels.sampling.state import FinishedRound, NextSpans
from shoal.kv.pinned import shared_words
from shoal.speculation.blocks import DraftRule
from shoal.speculation.replay import ReplayProposer


@contextmanager
def launching_ahead(engine: Engine, request: Request) -> Iterator[None]:
    """For a request that runs alone. It does nothing unless replayed drafts follow a draft pass."""
    runner, replay = engine.runner, request.proposer
    block = runner.drafter.spec.block if runner.drafter and replay and replay.uses_drafter else 0
    if not (isinstance(replay, ReplayProposer) and 0 < replay.wanted < block):
        yield
        return
    table, next_round = _drafts_by_position(engine, request, replay), runner.ops.next_round

    def with_replayed_drafts(last: FinishedRound, wanted: NextSpans, batch: Batch) -> None:
        next_round(last, wanted, batch)
        drafts = batch.tokens[None, 1 : 1 + replay.wanted]
        position = batch.positions[:1].clamp(min=0)  # after a NaN it is -1
        torch.index_select(table, 0, position, out=drafts)

    with (
        mock.patch.object(engine._speculator, "rule", lambda _: DraftRule(replay.wanted)),
        mock.patch.object(runner.ops, "next_round", with_replayed_drafts),
    ):
        yield


def _drafts_by_position(engine: Engine, request: Request, replay: ReplayProposer) -> torch.Tensor:
    """[positions, drafts], in RAM, since --vram leaves no room for it on the card."""
    first, device = len(request.prompt), engine.runner.device
    assert request.params.max_tokens
    positions = first + request.params.max_tokens
    table = torch.zeros(positions * replay.wanted, dtype=torch.int32)
    on_host = table.numpy()
    if device.type == "cuda":
        table, on_host = shared_words(len(table), device)
        on_host[:] = 0
    for position in range(first, positions):
        drafts = replay.propose(range(position + 1), DraftBlock(), 0, 0)  # it reads only the length
        on_host[position * replay.wanted :][: len(drafts)] = drafts
    return table.view(positions, replay.wanted)
