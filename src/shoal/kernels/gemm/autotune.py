"""Timing each large gemm's launch shapes on the card at hand, once, and keeping the quickest."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import torch
from torch import Tensor

from shoal.checkpoint.spec import ExpertsSpec, RouterSpec
from shoal.garbage import uncollected
from shoal.kernels.batch import Batch, RouterLogits, uses_decode_kernels
from shoal.kernels.gemm import launch_shapes
from shoal.kernels.gemm.launch_shapes import GemmProblem, LaunchShape
from shoal.kernels.gemm.launcher import Gemm, launch_gemm, map_tensors
from shoal.kernels.moe.routing import route
from shoal.kernels.runtime import nvrtc
from shoal.kernels.runtime.launch import compile_ahead, noting
from shoal.kernels.runtime.sms import share_of_card
from shoal.progress import Progress
from shoal.remembered import Remembered

_MIN_WEIGHTS = 2**23  # in one launch; a smaller one takes its few microseconds in any shape
_MUST_BEAT = 0.995  # times the default shape's time, so that noise does not displace that shape
# Added to a shape's time. Spilled registers stay in L2 during a trial, but not in a real round.
_US_A_SPILLED_BYTE = 0.04
_LAUNCHES, _REPLAYS = 20, 5
_RECORD = Remembered("launch-shapes.json", version=1, most=4096)

Scope = Callable[[], AbstractContextManager[None]]


def tune(gemms: Sequence[Gemm], in_workspace: Scope, progress: Progress) -> None:
    """Choose a shape for each problem among `gemms`, timing it with its last gemm's rows."""
    by_problem: defaultdict[GemmProblem, list[Gemm]] = defaultdict(list)
    for gemm in filter(is_large, gemms):
        by_problem[gemm.problem()].append(gemm)
    name = torch.cuda.get_device_name() + share_of_card()
    card, known, new = f"{name}, {nvrtc.build_id()}", _RECORD.read(), {}
    for problem in by_problem:
        shapes = {str(shape): shape for shape in launch_shapes.candidates(problem)}
        if shape := shapes.get(str(known.get(f"{card}, {problem}"))):
            launch_shapes.chosen[problem] = shape
        elif len(shapes) > 1 and problem not in launch_shapes.chosen:
            new[problem] = list(shapes.values())
    with noting() as launches:
        for problem, candidates in new.items():
            for shape in candidates:
                launch_gemm(by_problem[problem][-1], shape)
    compile_ahead(launches, progress)
    for done, (problem, candidates) in enumerate(new.items(), 1):
        with in_workspace():
            trials = _trials(by_problem[problem])
        first, *others = times = [time_us(trials, shape) for shape in candidates]
        del trials
        best = times.index(min(others)) if min(others) < _MUST_BEAT * first else 0
        launch_shapes.chosen[problem] = candidates[best]
        _RECORD.update({f"{card}, {problem}": str(candidates[best])})
        progress("Timing kernels on this card", done, len(new))


def time_us(trials: Sequence[Gemm], shape: LaunchShape) -> float:
    """The time of one launch, replayed from a CUDA graph."""
    graph, times = torch.cuda.CUDAGraph(), []
    launch_gemm(trials[0], shape)
    with uncollected(), torch.cuda.stream(_side_stream(torch.cuda.current_device())):
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            for trial in trials:
                launch_gemm(trial, shape)
        finally:
            graph.capture_end()
    for _ in range(_REPLAYS):
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the card busy while the timed replay is queued
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        times.append(1e3 * began.elapsed_time(ended) / len(trials))
    with noting() as launches:
        launch_gemm(trials[0], shape)
    return float(min(times)) + _US_A_SPILLED_BYTE * nvrtc.spilled_bytes(launches[0].kernel)


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One stream for all captures, since PyTorch keeps memory for each stream that captures."""
    return torch.cuda.Stream(device)


def is_large(gemm: Gemm) -> bool:
    problem, experts = gemm.problem(), gemm.routing.ids.shape[1] if gemm.routing else 1
    return 16 * problem.bands * problem.columns * experts >= _MIN_WEIGHTS


def _trials(gemms: Sequence[Gemm]) -> list[Gemm]:
    """The last gemm on random inputs, with each layer's weights in turn, so that L2 misses."""
    last, device = gemms[-1], gemms[-1].first.bands.device
    trial: Gemm = map_tensors(last, partial(_random_like, device=device))
    trial.x.planes[:, 0] = 0
    if trial.x.squares is not None:
        trial.x.squares.fill_(16)
    if trial.routing:
        (rows, per_token), top_k = trial.routing.ids.shape, trial.routing.top_k
        spec = ExpertsSpec(trial.first.experts, top_k, 1, RouterSpec(bias=False), per_token > top_k)
        logits = torch.randn(rows, 1, spec.count, device=device)
        batch = Batch.over(trial.routing.ids.new_zeros(Batch.words(rows, 1)), rows, rows)
        trial = trial._replace(routing=route(RouterLogits(logits, None, spec), batch))
    alike = [p for p in gemms if p.constants() == last.constants()]
    launches = _LAUNCHES if uses_decode_kernels(last.rows) else 1
    layers = (alike * math.ceil(launches / len(alike)))[-launches:]
    return [trial._replace(first=layer.first, second=layer.second) for layer in layers]


def _random_like(tensor: Tensor, device: torch.device) -> Tensor:
    fresh = tensor.new_empty_strided(tensor.shape, tensor.stride(), device=device)
    return fresh.normal_() if fresh.is_floating_point() else fresh.zero_()
