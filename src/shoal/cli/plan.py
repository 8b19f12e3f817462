"""`shoal plan`: what start-up would choose and reserve, from the file headers alone."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cli.options import with_settings
from shoal.cli.progress import ProgressDisplay
from shoal.cli.terminal import note, write_answer, write_json
from shoal.config import Settings, parse_bytes
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
    from shoal.distributed.layers.plan import PipelinePlan
    from shoal.engine.plan import MemoryPlan

Report = dict[str, Any]


@with_settings
def plan(
    settings: Settings,
    ram: Annotated[
        str | None,
        typer.Option(help="Free RAM to plan for, such as 32GiB. Default: what is free here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say what will fit in --vram, without a GPU and without downloading the weights."""
    from shoal.checkpoint.choice import SeveralFilesError
    from shoal.checkpoint.locate import check_pairing
    from shoal.distributed.aliases import first_that_fits

    ram_bytes = None if ram is None else parse_bytes("--ram", ram, least=1)
    check_pairing(settings.model, settings.draft)
    card = _card_bytes(settings)

    def planned(settings: Settings) -> tuple[list[str], Report]:
        """The model's several files, or else its report."""
        try:
            model = _headers(settings)
        except SeveralFilesError as several:
            return several.files, {}
        return [], _report(model, settings, card, ram_bytes)

    try:
        files, report = first_that_fits(settings, planned)
    except ShoalError as error:
        if as_json:
            write_json({"fits": False, "reason": str(error)})
        raise
    if files:
        _compare(files, settings, card, ram_bytes, as_json)
    elif as_json:
        write_json(report)
    else:
        write_answer(_text(report))


def _headers(settings: Settings) -> Checkpoint:
    from shoal.models.opening import open_model

    with ProgressDisplay() as progress:
        return open_model(settings.model, progress, headers_only=True)


def _compare(
    files: list[str], settings: Settings, card: int | None, ram: int | None, as_json: bool
) -> None:
    """Plan each quantisation, and list them from the largest to the smallest."""
    from shoal.checkpoint.locate import file_within

    reports: list[Report] = []
    for file in files:
        own = replace(settings, model=file_within(settings.model, file))
        report: Report = {"file": file, "model": own.model, "file_bytes": None}
        try:
            model = _headers(own)
            report["file_bytes"] = sum(tensor.nbytes for tensor in model.tensors.values())
            report |= _report(model, own, card, ram)
        except ShoalError as error:
            report |= {"fits": False, "reason": str(error)}
        reports.append(report)
    reports.sort(key=lambda report: -(report["file_bytes"] or 0))
    fitting = [report for report in reports if report["fits"]]
    if as_json:
        write_json({"fits": bool(fitting), "files": reports})
    else:
        write_answer(_table(reports))
    if not fitting:
        smallest = min(reports, key=lambda report: report["file_bytes"] or math.inf)
        raise ShoalError(f"None of these files fits. {smallest['reason']}")
    note(f"Choose one as in -m {fitting[0]['model']}")


def _table(reports: list[Report]) -> str:
    width = max(len(report["file"]) for report in reports)
    lines = [f"{'file':<{width}}      GB  context  KV bits  experts held"]
    for report in reports:
        size = f"{report['file_bytes'] / 1e9:6.1f}" if report["file_bytes"] else " " * 6
        outcome = "does not fit" if report["file_bytes"] else report.get("reason")
        if report["fits"]:
            outcome = "{context:7,}  {kv_bits:7}  {resident_share:12.0%}".format_map(report)
        lines.append(f"{report['file']:<{width}}  {size}  {outcome}")
    return "\n".join(lines) + "\n"


def _card_bytes(settings: Settings) -> int | None:
    """Start-up's budget on a card where nothing else runs, or None for the CPU."""
    from shoal.engine.device import spare_bytes, total_gpu_bytes

    if settings.device == "cpu":
        return None
    if settings.vram_bytes:
        return settings.vram_bytes
    if total := total_gpu_bytes():
        return total - spare_bytes(total)
    if settings.device == "cuda":
        raise ShoalError("No usable GPU was found. Give the card's size, as in --vram 23.5GiB.")
    note("No usable GPU was found, so this plan is for the CPU. For a card, add --vram 23.5GiB.")
    return None


def _report(model: Checkpoint, settings: Settings, card: int | None, ram: int | None) -> Report:
    import torch

    from shoal.checkpoint.contents import absent_bytes
    from shoal.distributed.fitting import optional_drafter, plan_rank, split_for
    from shoal.distributed.layers.plan import plan_pipeline
    from shoal.engine.device import free_bytes, pinnable_bytes

    drafter, settings = optional_drafter(model, settings, headers_only=True)
    gpus, absent = settings.gpus, sum(absent_bytes(each) for each in (model, drafter) if each)
    gpu, free = card is not None, ram or free_bytes(torch.device("cpu"))
    pinnable = pinnable_bytes() if gpu and ram is None else None
    cards = _each_card(settings, card) if card else None
    split = split_for(model, drafter, settings, cards, free, pinnable) if gpus > 1 else None
    if split and split.kind == "layers":
        limit = min(free, pinnable or free) if gpu else None
        pipeline = plan_pipeline(model, drafter, settings, cards, free, limit)
        planned, budget, stages = pipeline.total, sum(cards or [free]), _stages(pipeline, cards)
        projected = _projected_in_stages(model, pipeline, cards) if cards else None
    else:
        free, pinnable = free // gpus, pinnable and pinnable // gpus
        card = min(cards) if cards else None
        planned = plan_rank(model, drafter, settings, card, free, pinnable)
        budget, stages = card or free, None
        projected = _projected(model, planned, settings, card) if card else None
    return {
        "fits": True,
        "model": model.name,
        "device": "cuda" if gpu else "cpu",
        "gpus": gpus,
        "split": split and split.kind,
        "split_reason": split and split.why,
        "stages": stages,
        "download_bytes": absent,
        **_choices(planned, drafter, gpu),
        "resident_share": planned.resident_share,
        "projected": projected,
        "parts": dict(planned.parts),
        "total_bytes": planned.nbytes,
        "budget_bytes": budget,
        "host": {
            "paged_bytes": planned.paged_bytes,
            "expert_bytes": planned.expert_ram_bytes,
            "prefix_cache_bytes": planned.capacity.host_bytes,
            "free_bytes": free,
            "pinnable_bytes": min(free, pinnable or free) if gpu else None,
        },
    }


def _each_card(settings: Settings, first: int) -> list[int]:
    """`_card_bytes` for each GPU of a split. Absent ones count as like those that are here."""
    from shoal.engine.device import each_gpu_bytes, spare_bytes

    totals = each_gpu_bytes(settings.gpus) if settings.gpus > 1 else []
    idle = [total - spare_bytes(total) for total in totals]
    return list(settings.vram_caps) or idle or [first] * settings.gpus


def _stages(pipeline: PipelinePlan, cards: list[int] | None) -> list[Report]:
    return [
        {
            "first_layer": layers[0],
            "last_layer": layers[-1],
            "held_tokens": memory.held_tokens,
            "resident_share": memory.resident_share,
            "parts": dict(memory.parts),
            "total_bytes": memory.nbytes,
            "budget_bytes": cards[number] if cards else None,
        }
        for number, (layers, _, _, memory) in enumerate(pipeline.stages)
    ]


def _projected_in_stages(model: Checkpoint, pipeline: PipelinePlan, sizes: list[int]) -> Report:
    """Each card takes its share of the time that it would need for all the layers."""
    from shoal.bench import cards

    typical, seconds = [cards.cards_of(size)[0] for size in sizes], dict.fromkeys(cards.BUSES, 0.0)
    for card, stage in zip(typical, pipeline.stages, strict=True):
        share = len(stage.layers) / len(model.spec.layers)
        missed = cards.likely_miss_rate(stage.memory.resident_share)
        for bus in seconds:
            seconds[bus] += share / cards.tokens_a_second(model, card, bus, missed)
    return {
        "card": " and an ".join(dict.fromkeys(card.name for card in typical)),
        "bus": min(typical, key=lambda card: cards.BUSES[card.bus]).bus,
        "miss_rate": cards.likely_miss_rate(pipeline.total.resident_share),
        "tokens_s": {bus: 1 / step for bus, step in seconds.items()},
    }


def _projected(model: Checkpoint, planned: MemoryPlan, settings: Settings, card: int) -> Report:
    from shoal.bench import cards
    from shoal.distributed.shards import shard

    own, typical = shard(model, None, 0, settings.gpus)[0], cards.cards_of(card)[0]
    missed = cards.likely_miss_rate(planned.resident_share)
    speeds = {bus: cards.tokens_a_second(own, typical, bus, missed) for bus in cards.BUSES}
    return {"card": typical.name, "bus": typical.bus, "miss_rate": missed, "tokens_s": speeds}


def _choices(planned: MemoryPlan, drafter: DraftCheckpoint | None, gpu: bool) -> Report:
    from shoal.core import PAGE_TOKENS

    capacity, policy = planned.capacity, planned.capacity.kv
    sparse = policy.attend if capacity.context > policy.pattern.dense * PAGE_TOKENS else None
    return {
        "context": capacity.context,
        "max_concurrent": capacity.slots,
        "kv_bits": policy.bits if gpu or policy.bits < 16 else 32,
        "pool_tokens": (policy.resident_pages or capacity.pool_pages) * PAGE_TOKENS,
        "attend": sparse and sparse._asdict(),
        "drafter": drafter and drafter.name,
        "drafter_shrunk_to": planned.shrink_drafter_to and planned.shrink_drafter_to.name,
        "approximations": planned.approximations,
    }


def _text(report: Report) -> str:
    gpu, host = report["device"] == "cuda", report["host"]
    memory = {"GPU memory" if gpu else "Memory": _memory(report)}
    if gpu and report["stages"]:
        memory = {
            f"GPU {number}: layers {stage['first_layer']} to {stage['last_layer']}": _memory(stage)
            for number, stage in enumerate(report["stages"], 1)
        }
    ram = {
        "paged out": f"{_gib(host['paged_bytes'])}{', pinned' if gpu else ''}",
        "prefix cache": f"{_gib(host['prefix_cache_bytes'])} at most",
    }
    if host["expert_bytes"]:
        ram = {"experts": f"{_gib(host['expert_bytes'])}{', pinned' if gpu else ''}"} | ram
    if gpu:
        ram |= {"free": _gib(host["free_bytes"]), "can be pinned": _gib(host["pinnable_bytes"])}
    where = f"the GPU{'s' * bool(report['stages'])}" if gpu else "in RAM, on the CPU"
    sections = {
        f"{report['model']} fits {where}": _settings(report),
        **memory,
        "Host RAM" if gpu else "Besides that": ram,
    }
    return "\n".join(
        f"{title}\n" + "".join(f"  {name:<16}{value}\n" for name, value in lines.items())
        for title, lines in sections.items()
    )


def _memory(report: Report) -> dict[str, str]:
    total = f"{_gib(report['total_bytes'])} of {_gib(report['budget_bytes']).strip()}"
    return {name: _gib(nbytes) for name, nbytes in report["parts"].items()} | {"total": total}


def _settings(report: Report) -> dict[str, str]:
    attention, drafter = "all tokens", report["drafter"] or "none"
    if attend := report["attend"]:
        kind = "latest" if attend["recent"] else "best"
        attention = f"all up to {attend['dense']:,} tokens, then the {kind} {attend['budget']:,}"
    if report["drafter"]:
        shrunk = report["drafter_shrunk_to"]
        drafter += f", at most {shrunk} to fit" if shrunk else ", as stored"
    lines = {
        "context": f"{report['context']:,} tokens",
        "requests": f"{report['max_concurrent']} at once",
        "KV": f"{report['kv_bits']} bits",
        "pool": f"{report['pool_tokens']:,} tokens",
        "attention": attention,
        "drafter": drafter,
        "approximations": "; ".join(report["approximations"]) or "none",
    }
    if report["resident_share"] < 1:
        lines["experts"] = f"{report['resident_share']:.0%} cached, and the rest fetched from RAM"
    if projected := report["projected"]:
        lines["projected speed"] = _speed(projected)
    if report["split"]:
        lines["split"] = f"{report['split']}: {report['split_reason']}"
    if report["split"] == "tensor":
        lines["ranks"] = f"{report['gpus']}; the memory below is for each"
    if report["download_bytes"]:
        lines["to download"] = f"{report['download_bytes'] / 1e9:.1f} GB"
    return lines


def _speed(projected: Report) -> str:
    """On the card's own bus, and on half as many lanes where that makes a difference."""
    own, x8 = (round(projected["tokens_s"][bus]) for bus in (projected["bus"], "x8"))
    halved = f"; {x8} over PCIe x8" if x8 != own else ""
    return f"{own} tokens/s without drafts, on an {projected['card']}{halved}"


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:6.2f} GiB"
