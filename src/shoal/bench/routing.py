"""`shoal bench routing`: which experts a model's tokens choose, for sizing an expert cache."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shoal.bench.reports import Report, percent, show_table
from shoal.bench.timing import timed_run, without_graphs
from shoal.checkpoint.spec import ExpertsSpec, ModelSpec
from shoal.config import SamplingParams
from shoal.core import NoDrafts, Request
from shoal.errors import ShoalError
from shoal.kernels.batch import Routing
from shoal.kernels.moe.reference import MEMORY

if TYPE_CHECKING:
    from shoal.engine.engine import Engine
    from shoal.engine.runner import Runner

FORMAT = 1  # of the report and of the traces
ROUND_ROWS = (1, 8, 15)
RESIDENT_FRACTIONS = (0.1, 0.25, 0.4, 0.6, 0.8)
POLICIES = ("static", "LRU", "decayed use")  # the last is the engine's
_ROUTING_OPS = ("route", "route_swiglu", "route_and_fetch")

Choices = list[list[int]]  # one layer's routed experts, for each row of one pass


class Trace(NamedTuple):
    """The experts that one prompt and its reply chose."""

    name: str
    tokens: list[int]  # those that went through the model
    prefilled: int  # how many of them did so in prefill; each of the others took one round
    experts: NDArray[np.int16]  # [tokens, layers with experts, top_k]

    @property
    def decoded(self) -> NDArray[np.int16]:
        return self.experts[self.prefilled :]

    def json_line(self) -> str:
        fields = {"format": FORMAT, **self._asdict(), "experts": self.experts.tolist()}
        return json.dumps(fields, separators=(",", ":")) + "\n"


def expert_layers(spec: ModelSpec) -> tuple[list[int], ExpertsSpec]:
    """The numbers of the layers that have experts, and the spec that they share."""
    found = {number: layer.experts for number, layer in enumerate(spec.layers) if layer.experts}
    if not found:
        raise ShoalError("This model has no experts to route to. Name one that has with --model.")
    return list(found), found[min(found)]


@contextmanager
def recording_choices(runner: Runner) -> Iterator[list[Choices]]:
    """List every expert layer's choices, pass after pass, without padding rows or shared experts.

    Rounds run without CUDA graphs meanwhile, and each layer waits for the device.
    """
    recorded: list[Choices] = []
    ops = runner.ops

    def recording(op: Callable[..., Any], *args: Any) -> Any:
        result = op(*args)
        routing = result if isinstance(result, Routing) else result[1]
        ids, weights = routing.ids.cpu(), routing.topk_weights.cpu()
        recorded.append(ids[weights.any(1), : routing.top_k].tolist())
        return result

    vars(ops).update({name: partial(recording, getattr(ops, name)) for name in _ROUTING_OPS})
    try:
        with without_graphs(runner):
            yield recorded
    finally:
        for name in _ROUTING_OPS:
            del vars(ops)[name]


def experts_a_round(runner: Runner, rows: int, run: Callable[[], object]) -> float | None:
    """The mean number of distinct experts in a layer, over the rounds of `rows` rows in `run`."""
    with recording_choices(runner) as choices:
        run()
    distinct = [len(set().union(*layer)) for layer in choices if len(layer) == rows]
    return float(np.mean(distinct)) if distinct else None


def record(engine: Engine, name: str, prompt: Sequence[int], params: SamplingParams) -> Trace:
    """Let the model answer a prompt, a token a round, and keep its routing."""
    layers = len(expert_layers(engine.runner.target.spec)[0])
    request = Request(prompt, params, proposer=NoDrafts(), reuse=False)
    with recording_choices(engine.runner) as recorded:
        reply = timed_run(engine, request).tokens
    by_layer = [[row for rows in recorded[i::layers] for row in rows] for i in range(layers)]
    experts = np.array(by_layer, np.int16).swapaxes(0, 1)
    return Trace(name, [*prompt, *reply][: len(experts)], len(prompt) - 1, experts)


def report(traces: Sequence[Trace], spec: ModelSpec) -> Report:
    """Figures over the decoded tokens. Each is a mean over the layers, unless it says otherwise."""
    layers, experts = expert_layers(spec)
    count, top_k = experts.count, experts.top_k
    used = [_used(trace.decoded, count) for trace in traces]
    uses = np.sum([each.sum(0) for each in used], 0)  # [layers, experts]
    by_rows = {rows: _distinct(used, rows) for rows in (*ROUND_ROWS, 2)}
    pairs = by_rows[2]
    ranked = np.sort(uses, axis=None)[::-1]  # over all layers, as one cache would serve them
    return {
        "format": FORMAT,
        "experts": count,
        "top_k": top_k,
        "layers": layers,
        "replies": len(traces),
        "decoded_tokens": sum(map(len, used)),
        "distinct_experts": [
            {
                "rows": rows,
                "mean": float(np.mean(by_layer)),
                "uniform": count * (1 - (1 - top_k / count) ** rows),
                "by_layer": by_layer,
            }
            for rows in ROUND_ROWS
            if (by_layer := by_rows[rows])
        ],
        "shared_with_previous_token": float(2 - np.mean(pairs) / top_k) if pairs else None,
        "gini": float(np.mean([_gini(layer) for layer in uses])),
        "gini_by_layer": [_gini(layer) for layer in uses],
        "most_used": [
            {"fraction": f, "of_uses": float(ranked[: round(f * len(ranked))].sum() / ranked.sum())}
            for f in RESIDENT_FRACTIONS
        ],
        "miss_rates": [
            {"fraction": f, **miss_rates(traces, count, max(round(f * count), 1))}
            for f in RESIDENT_FRACTIONS
        ],
        "uses": uses.tolist(),
    }


def miss_rates(traces: Sequence[Trace], count: int, slots: int) -> dict[str, float]:
    """Replay the decoded tokens through three kinds of cache, with `slots` experts a layer.

    The first half of the tokens fills each cache, and fixes the static one. The rest are counted.
    """
    used = np.concatenate([_used(trace.decoded, count) for trace in traces])
    half = len(used) // 2

    def best(values: NDArray[Any]) -> NDArray[np.bool_]:
        ranks: NDArray[np.intp] = np.argsort(np.argsort(-values, 1, kind="stable"), 1)
        return ranks < slots

    static, last_use, scores = best(used[:half].sum(0)), np.zeros(used[0].shape), 0.0 * used[0]
    decayed, missed = best(scores), np.zeros(3)
    for step, now in enumerate(used, 1):
        if step > half:
            missed += [(now & ~held).sum() for held in (static, best(last_use), decayed)]
        last_use[now], scores = step, scores * (1 - 1 / MEMORY) + now
        # As in the engine: a hit keeps its slot, and a miss competes with the unused for theirs.
        decayed = best(np.where(decayed & now, np.inf, np.where(decayed | now, scores, -1)))
    return dict(zip(POLICIES, (missed / used[half:].sum()).tolist(), strict=True))


def _used(choices: NDArray[np.int16], count: int) -> NDArray[np.bool_]:
    """[tokens, layers, experts]: whether the token used the expert."""
    used = np.zeros((*choices.shape[:2], count), np.bool_)
    np.put_along_axis(used, choices, True, 2)
    return used


def _distinct(used: Sequence[NDArray[np.bool_]], rows: int) -> list[float]:
    """For each layer, the mean number of experts that `rows` consecutive tokens of a reply use.

    That is what a round reads if all its drafts are right. Empty if no reply is that long.
    """
    counts = [sliding_window_view(u, rows, 0).any(3).sum(2) for u in used if len(u) >= rows]
    return np.concatenate(counts).mean(0).tolist() if counts else []


def _gini(uses: NDArray[np.int64]) -> float:
    """0 if all experts are used equally, and nearly 1 if one takes all the uses."""
    return float(np.abs(uses[:, None] - uses).sum() / (2 * len(uses) * uses.sum()))


def show(report: Report) -> None:
    print(
        f"{report['decoded_tokens']:,} tokens of {report['replies']:,} replies, each choosing "
        f"{report['top_k']} of {report['experts']} experts in {len(report['layers'])} layers.\n"
    )
    show_table(
        ["rows", "distinct experts a layer", "if routing were uniform"],
        (
            [str(each["rows"]), f"{each['mean']:.1f}", f"{each['uniform']:.1f}"]
            for each in report["distinct_experts"]
        ),
    )
    show_table(
        ["% of experts, most used first", "% of uses"],
        ([f"{100 * e['fraction']:.0f}", percent(e["of_uses"])] for e in report["most_used"]),
    )
    show_table(
        ["% resident", *(f"% missed: {policy}" for policy in POLICIES)],
        (
            [f"{100 * each['fraction']:.0f}", *(percent(each[policy]) for policy in POLICIES)]
            for each in report["miss_rates"]
        ),
    )
    print(f"Gini coefficient of use: {report['gini']:.2f}.")
    if (shared := report["shared_with_previous_token"]) is not None:
        print(f"A token shares {shared:.0%} of its experts with the token before.")
