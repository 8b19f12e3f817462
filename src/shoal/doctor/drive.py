"""Runs tiny models through prefill and decode, comparing each kernel with its reference."""

from __future__ import annotations

import random
import tempfile
from functools import partial
from pathlib import Path

import torch

from shoal.checkpoint.spec import ExpertsSpec
from shoal.config import Attend, SamplingParams
from shoal.core import MAX_ROUND_ROWS, PAGE_TOKENS
from shoal.distributed.communicator import Unconnected
from shoal.engine.rounds import Span, describe
from shoal.engine.runner import Runner
from shoal.engine.self_check.comparison import Comparison
from shoal.engine.self_check.passes import Passes
from shoal.kernels.backend import Backend
from shoal.kernels.batch import Batch, Counters, TailWeights
from shoal.kv.config import CacheConfig, KVConfig
from shoal.models.dflash import DFlash
from shoal.models.expert_cache import ExpertCacheConfig
from shoal.models.loader import WeightLoader
from shoal.models.target import Target
from shoal.models.tensor_parallel import SINGLE_RANK_GROUP
from shoal.progress import Progress, silent
from shoal.quant.encoding import Encoding
from shoal.quant.matrix import Experts, Matrix
from shoal.quant.random_blocks import random_blocks
from shoal.synthetic.tiny import BLANK, TINY_MODELS, TinyModel, TinySize, write_tiny

# Slot 0 holds a prompt long enough to select pages, and slot 1 one that reads all of its own.
LONG, SHORT = 12 * PAGE_TOKENS + 9, 4 * PAGE_TOKENS - 2
_PAGES, _SHORT_PAGES, _CHUNK_TOKENS, _RESIDENT_PAGES = 14, 6, 256, 3
_DENSE, _BUDGET = 6 * PAGE_TOKENS, 5 * PAGE_TOKENS  # the first page, two hot ones, and two picks
# Only these hold text. Among pages of random text, rounding would decide which ones are selected,
# and a right kernel could select other pages than its reference.
_PAGES_WITH_TEXT = (0, 3, 9, 11, 12)
_FAVOURED = 7  # slot 1 always samples it, so that its drafts can be right
_SAMPLED = SamplingParams(
    temperature=1.2, top_k=40, top_p=0.9, min_p=0.01, repetition_penalty=1.3,
    presence_penalty=0.5, frequency_penalty=0.5, seed=1,
)  # fmt: skip


def tiny_runner(
    model: TinyModel, size: TinySize, config: CacheConfig, ops: Backend, device: torch.device
) -> Runner:
    group = Unconnected(1) if model.ranked else SINGLE_RANK_GROUP
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        files = write_tiny(Path(folder), model, size, config.context)
        experts = ExpertCacheConfig(size.experts // 2) if model.cached else None
        weights, drafter = WeightLoader(files.tensors, device, experts=experts), None
        target = Target(ops, weights, files.spec, group)
        weights.read("", silent)
        if model.drafter:
            weights = WeightLoader(files.draft_tensors, device)
            drafter = DFlash(target, weights, files.draft_spec)
            weights.read("", silent)
    return Runner(target, drafter, config, device, workspace_bytes=64 * 2**20)


class Drive:
    """One tiny model, loaded, with a prompt for each of two slots."""

    def __init__(
        self,
        model: TinyModel,
        size: TinySize,
        ops: Backend,
        device: torch.device,
        comparison: Comparison,
    ) -> None:
        attend = Attend(_DENSE, _BUDGET, recent=not model.selects)
        kv = KVConfig(
            model.kv_bits, attend, resident_pages=_RESIDENT_PAGES if model.paging else None
        )
        pages, rng = _PAGES + _SHORT_PAGES, random.Random(0)
        config = CacheConfig(2, _PAGES * PAGE_TOKENS, pages, _CHUNK_TOKENS, 0, kv)
        runner = tiny_runner(model, size, config, ops, device)
        self.passes = Passes(runner, comparison, f"with {model.name}")
        self.text = rng.choices(range(_FAVOURED + 1, size.vocab), k=config.context)
        self.sparse_text = [
            token if not model.selects or position // PAGE_TOKENS in _PAGES_WITH_TEXT else BLANK
            for position, token in enumerate(self.text)
        ]
        shuffled = rng.sample(range(pages), pages)
        runner.cache.assign(0, shuffled[:_PAGES])
        runner.cache.assign(1, shuffled[_PAGES:])
        balance = runner.cache.full.cold.all.balance
        balance.copy_(torch.linspace(0.5, 2, balance.numel()).view_as(balance))
        biased = SamplingParams(temperature=0, logit_bias={_FAVOURED: 100})
        runner.sampler.assign(0, _SAMPLED.resolved({}), self.text[:LONG], masked=True)
        runner.sampler.assign(1, biased.resolved({}), self.text[:SHORT], masked=False)
        runner.sampler.state.masks.fill_(0x5A5A5A5A)

    def spans(self, long_rows: int, short_rows: int) -> list[Span]:
        """One for each slot. Slot 1's crosses into a new page, and only its last draft is wrong."""
        drafts = [*[_FAVOURED] * (short_rows - 1), _FAVOURED + 1]
        return [Span(0, LONG, self.text[:long_rows]), Span(1, SHORT, drafts)]

    def run(self) -> None:
        """Rounds of 1, 2, 8 and 16 rows, since each has other forms of gemm or attention."""
        passes = self.passes
        passes.prefill(0, self.sparse_text, 0, LONG - 4, fast=True)
        passes.prefill(0, self.sparse_text, LONG - 4, LONG)  # resumes within a chunk
        passes.prefill(1, self.text, 0, SHORT)
        passes.round(self.spans(1, 1)[:1], rows=1, drafts=7)
        passes.round(self.spans(1, 1), rows=2)
        passes.round(self.spans(3, 4), rows=8)
        passes.round(self.spans(9, 5), rows=16)
        passes.fill_page(1, SHORT // PAGE_TOKENS)


class EveryEncoding:
    """A decode matmul and a prefill one in each encoding, since the tiny models have only some."""

    def __init__(self, ops: Backend, device: torch.device, comparison: Comparison) -> None:
        self._ops, self._comparison, self._device = ops, comparison, device

    def run(self) -> None:
        ops, device, (rows, columns) = self._ops, self._device, (32, 512)
        for encoding in Encoding:
            matrix = _random_matrix(encoding, rows, columns, device)
            for tokens in (3, MAX_ROUND_ROWS + 2):
                self._comparison.label = f"{tokens} rows of {encoding.name} weights"
                self._comparison.batch = None
                values = torch.randn(tokens, columns, device=device)
                ops.matmul([matrix], ops.join([values], None, 0.0, Counters(device)))


class LayerTails:
    """The persistent kernel, if the card takes it. The tiny models are too narrow for it."""

    def __init__(self, ops: Backend, device: torch.device, comparison: Comparison) -> None:
        self._ops, self._comparison, self._device = ops, comparison, device
        hidden, width, spec = 2048, 256, ExpertsSpec(32, 8, 2.5)
        matrix = partial(_random_matrix, device=device)

        def experts(encoding: Encoding, rows: int, columns: int) -> Experts:
            return Experts(*(matrix(encoding, rows, columns, experts=n) for n in (spec.count, 1)))

        values = torch.randn(4, hidden, generator=torch.Generator().manual_seed(0)).to(device)
        self._stream, self._attended = values[:1], values[1:2, : 2 * width].contiguous()
        mlp_norm, next_norm = 1 + values[2:] / 10
        self._weights = TailWeights(
            matrix(Encoding.Q4_K, hidden, 2 * width), mlp_norm,
            matrix(Encoding.F32, spec.count, hidden), None, spec,
            experts(Encoding.Q4_K, 2 * width, hidden), experts(Encoding.Q6_K, hidden, width),
            next_norm, [matrix(Encoding.Q6_K, 256, hidden), matrix(Encoding.Q4_K, 768, hidden)],
        )  # fmt: skip

    def run(self) -> None:
        """Two launches, since the first prepares the memory of the second's messages."""
        ops, stream = self._ops, self._stream
        if not ops.takes_layer_tail(self._weights):
            return
        words = torch.tensor(describe([Span(0, 0, [0])], 1, 1), dtype=torch.int32)
        batch = Batch.over(words.to(self._device), 1, 1)
        self._comparison.label, self._comparison.batch = "a plain step with Q4_K_M weights", batch
        attended, counters = ops.join([self._attended], None, 0.0, batch.counters), batch.counters
        for _ in range(2):
            results = ops.layer_tail(stream, attended, self._weights, 1e-6, batch, counters)
            stream, counters = results.stream, results.counters


def _random_matrix(
    encoding: Encoding, rows: int, columns: int, device: torch.device, experts: int = 1
) -> Matrix:
    matrix = Matrix.zeros(encoding, rows, columns, experts, device)
    shape, seed = (experts * rows, columns), experts - 1  # so a shared expert is no routed one
    blocks = random_blocks(encoding, shape, std=columns**-0.5, seed=seed)
    matrix.write(0, torch.tensor(blocks, device=device), encoding)
    return matrix


Part = Drive | EveryEncoding | LayerTails


def compiled_drives(
    ops: Backend, device: torch.device, comparison: Comparison, progress: Progress
) -> list[Part]:
    from shoal.kernels.runtime.launch import compile_ahead, noting

    drives: list[Part] = [EveryEncoding(ops, device, comparison)]
    drives += [Drive(model, TinySize(), ops, device, comparison) for model in TINY_MODELS]
    drives.append(LayerTails(ops, device, comparison))
    with noting() as launches:
        for drive in drives:
            drive.run()
    compile_ahead(launches, progress)
    return drives


def compare_kernels(device: torch.device, progress: Progress) -> Comparison:
    from shoal.kernels.cuda_backend import CudaBackend

    ops, comparison = CudaBackend(), Comparison()
    drives = compiled_drives(ops, device, comparison, progress)
    with comparison.watching(ops):
        for done, drive in enumerate(drives):
            progress("Checking kernels", done, len(drives))
            drive.run()
    progress("Checking kernels", len(drives), len(drives))
    return comparison
