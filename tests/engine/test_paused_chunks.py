"""A paused chunk waits in pinned memory, which must never be freed during a graph's capture."""

import torch

from shoal.engine.rounds import Span
from shoal.kv.host import upload
from tests.builders.folders import write_laguna
from tests.engine.support import random_tokens, started


def test_a_stack_frame_that_outlives_a_pause_holds_none_of_its_memory(tmp_path, device):
    folder = write_laguna(tmp_path, layers=2, width=64, expert_width=32, dense_width=32)
    with started(folder, device) as engine:
        runner, span = engine.runner, Span(0, 0, random_tokens(40))
        runner.storage.map_pages(0, 0, [0])
        assert runner.prefill(span, encodes=False, layers=1) is None
        held = [runner._paused]  # as a traceback or a sampling profiler would
        assert runner.prefill(span, encodes=False) and runner.finish_prefill()
        sizes = [
            t.untyped_storage().nbytes() for t in (held[0].x, *held[0].normed) if t is not None
        ]
        assert len(sizes) > 1 and not any(sizes)

        def round_that_lets_go(shape, packed):
            held.clear()
            return runner.round(shape, packed)

        runner.launcher._function = round_that_lets_go
        runner.start_round([], runner.shape(4, 2, None, alternatives=False))  # a new graph
        runner.finish_round()
        assert not held and upload([7], torch.int32, runner.device).tolist() == [7]
