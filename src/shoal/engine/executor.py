"""The executor: everything that the decode loop and the scheduler ask of the devices.

They decide, and the executor carries out. This one drives a single device. With several GPUs,
`distributed/executor.py` overrides each method so that every rank makes the same call, and
`distributed/layers/executor.py` so that each pass goes through the cards in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from shoal.config import SamplingParams
from shoal.core import TokenLogprobs
from shoal.engine.ahead import NextSpan
from shoal.engine.rounds import Outcome, RoundShape, Span
from shoal.engine.runner import Runner

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from shoal.kv.disk.tier import BlockStorage


class PrefillChunk(NamedTuple):
    """Part of one prompt, whose keys and values are to be computed and cached."""

    span: Span
    uses_drafter: bool  # fill the drafter's context too
    fast: bool  # attend only to some of the cold pages, as `--prefill fast` allows
    layers: int | None  # pause after this many, so that a round can run; None runs the rest
    scored: Sequence[int] = ()  # when scoring, the token that follows each row
    alternatives: int = 0  # likeliest tokens to report for each scored row


class Executor:
    """Runs passes on one `Runner`. The scheduler's page copies go to `storage`."""

    chunks_ahead = 0  # whole chunks that may be left running while the next is launched
    queues_rounds = True  # whether `start_next_round` may be called

    def __init__(self, runner: Runner) -> None:
        self.runner = runner  # the one that samples
        self.storage: BlockStorage = runner.storage

    @property
    def runners(self) -> Sequence[Runner]:
        """All of this process's, in the order of their layers."""
        return [self.runner]

    @property
    def layers_left(self) -> int:
        """The layers that the paused chunk still has to run, or all if none is paused."""
        return self.runner.layers_left

    @property
    def last_chunk(self) -> Callable[[], bool]:
        """`finish_prefill` for the last whole chunk, valid while `chunks_ahead` more follow it."""
        return self.finish_prefill

    def assign(
        self, slot: int, params: SamplingParams, prompt: Sequence[int], masked: bool
    ) -> None:
        """Set up the sampler for a slot's new request."""
        self.runner.sampler.assign(slot, params, prompt, masked)

    def write_masks(self, first_row: int, masks: NDArray[np.int32]) -> None:
        """Set the allowed tokens of some rows of the next round."""
        self.runner.sampler.write_masks(first_row, masks)

    def prefill(self, chunk: PrefillChunk) -> list[TokenLogprobs] | None:
        """Launch a chunk, and give the log-probabilities of its scored tokens.

        None if the chunk has paused. Call again with the same span to go on.
        """
        runner = self.runner
        pauses = chunk.layers is not None and chunk.layers < runner.layers_left
        if not (pauses or chunk.scored) and runner.replay_prefill(
            chunk.span, chunk.uses_drafter, chunk.fast
        ):
            return []
        states = runner.prefill(chunk.span, chunk.uses_drafter, chunk.fast, chunk.layers)
        if states is None:
            return None
        return runner.logprobs(states, chunk.scored, chunk.alternatives) if chunk.scored else []

    def finish_prefill(self) -> bool:
        """Wait for the last whole chunk. False if the model computed a NaN or an infinity."""
        return self.runner.finish_prefill()

    def start_round(self, spans: Sequence[Span], shape: RoundShape) -> None:
        """Launch a round, without waiting for it."""
        self.runner.start_round(spans, shape)

    def start_next_round(self, spans: Sequence[NextSpan], shape: RoundShape) -> None:
        """Launch a round behind the one in flight, before that has been read."""
        self.runner.start_next_round(spans, shape)

    def recount(self, slot: int, reply: Sequence[int]) -> None:
        """Set the sampler's counts for a slot, after rounds whose tokens were dropped."""
        self.runner.sampler.recount(slot, reply)

    def finish_round(self) -> list[Outcome]:
        """Wait for the older round in flight, and give each span's outcome."""
        return self.runner.finish_round()

    def clear_nonfinite(self) -> None:
        """Remove from the KV caches the NaNs that a broken pass left there."""
        self.runner.clear_nonfinite()

    def close(self) -> None:
        """Free the host store and the CUDA graphs, and let go of the runner."""
        self.runner.close()
        del self.runner, self.storage
