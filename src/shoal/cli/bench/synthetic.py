"""The flags that put a random Laguna XS in the place of the model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from shoal.cli.progress import ProgressDisplay
from shoal.engine.settings import Settings

SyntheticFolder = Annotated[
    Path | None,
    typer.Option(help="Time a random Laguna XS and drafter, kept in this folder (21 GB)."),
]
SyntheticDrafter = Annotated[
    str, typer.Option(help="Its encoding: q4_0, q8_0, or bf16 like the published one.")
]


def with_synthetic(settings: Settings, folder: Path | None, draft_type: str) -> Settings:
    """The settings for the pair in `folder`, which is written if it is not there yet."""
    if folder is None:
        return settings
    from shoal.bench.synthetic import write_synthetic

    with ProgressDisplay() as progress:
        model, drafter = write_synthetic(folder, draft_type=draft_type, progress=progress)
    draft = drafter if settings.draft == "auto" else settings.draft
    return replace(settings, model=model, draft=draft)
