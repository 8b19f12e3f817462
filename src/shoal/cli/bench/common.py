"""The flags and the loading that several benchmarks share."""

from __future__ import annotations

import socket
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cli.loading import loaded
from shoal.cli.progress import ProgressDisplay
from shoal.cli.terminal import note
from shoal.config import Settings
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.llm import LLM

JsonFile = Annotated[
    Path | None, typer.Option("--json", help="Save the figures in this file, as they come.")
]
ChartFile = Annotated[Path | None, typer.Option(help="Draw charts in this PNG, SVG or PDF file.")]
PromptFile = Annotated[
    Path, typer.Argument(help='JSON Lines: HumanEval, GSM8K, or {"prompt": ...} on each line.')
]
PromptLimit = Annotated[int | None, typer.Option(min=1, help="Use only this many prompts.")]
Sms = Annotated[
    int | None,
    typer.Option(min=1, help="Use only this many of the card's SMs. An RTX 3090 has 82: try 80."),
]
Raw = Annotated[bool, typer.Option("--raw", help="Continue each prompt, with no chat template.")]
Think = Annotated[
    bool | None, typer.Option(help="Reason before answering. Default: the model's choice.")
]


def on_device(settings: Settings) -> Settings:
    """The settings with `--device auto` decided."""
    from shoal.engine.device import choose_device

    return replace(settings, device=choose_device(settings.device).type)


def use_sms(settings: Settings, sms: int | None) -> None:
    """Apply `--sms`. Call it before anything else uses the card."""
    if sms is None:
        return
    if settings.gpus > 1 or on_device(settings).device != "cuda":
        raise ShoalError("--sms needs a model on one GPU. Leave it out here.")
    from shoal.kernels.runtime.sms import hold_to_sms

    hold_to_sms(sms)


@contextmanager
def loaded_to_measure(settings: Settings, display: ProgressDisplay | None = None) -> Iterator[LLM]:
    """Load the model. Its summary, which reports quote, says if it has only part of the card."""
    from shoal.kernels.runtime.sms import share_of_card

    with loaded(settings, display) as llm:
        llm.engine.summary += share_of_card()
        yield llm


def loaded_without_disk(
    settings: Settings, display: ProgressDisplay | None = None
) -> AbstractContextManager[LLM]:
    """Load the model, keeping a benchmark's prompts out of the user's disk cache."""
    if settings.cache_dir:
        note("--cache-dir is left alone: only shoal bench agent times the disk.")
    return loaded_to_measure(replace(settings, cache_dir=None), display)


@contextmanager
def own_cache_dir(settings: Settings) -> Iterator[Settings]:
    """The settings with `--cache-dir`, if it is given, moved to a temporary folder inside it."""
    if not (parent := settings.cache_path):
        yield settings
        return
    try:
        parent.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory("", "bench-", parent)
    except OSError as error:
        raise ShoalError(
            f"--cache-dir is {parent}: {error.strerror}. Give a folder that you can write in."
        ) from None
    with temporary as folder:
        yield replace(settings, cache_dir=Path(folder))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def splits_layers(llm: LLM) -> bool:
    return len(llm.engine.executor.runners) > 1


def refuse_layer_split(llm: LLM, benchmark: str) -> None:
    """For benchmarks that look inside one runner, and would see only the last card's layers."""
    if splits_layers(llm):
        raise ShoalError(
            f"bench {benchmark} cannot measure a model that is split by layers. Use one GPU, "
            "or --split tensor."
        )


def lengths_that_fit(lengths: list[int], context: int, reply_tokens: int = 0) -> list[int]:
    """The lengths that leave room for the reply. Says so if it skips any."""
    kept = [length for length in lengths if length + reply_tokens <= context]
    if not kept:
        raise ShoalError(
            f"The context is {context:,} tokens, and the shortest test needs "
            f"{lengths[0] + reply_tokens:,}. Raise --context, or lower --lengths."
        )
    if len(kept) < len(lengths):
        note(f"Skipping {lengths[len(kept)]:,} tokens and up: the context is {context:,}.")
    return kept


def check_think(raw: bool, think: bool | None) -> None:
    if raw and think is not None:
        raise ShoalError("--think needs the chat template. Drop it, or drop --raw.")
