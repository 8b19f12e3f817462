"""Turns what the user typed (a path, an alias or a hub name) into local weights."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint.choice import CONFIG, choose_weights
from shoal.checkpoint.faults import shown
from shoal.checkpoint.files import ON_DISK, Files
from shoal.checkpoint.hub import fetch
from shoal.checkpoint.hub_client import HubName, parse_hub_name
from shoal.checkpoint.safetensors_file import INDEX
from shoal.errors import ShoalError

ALIASES = {"laguna-xs": HubName("poolside/Laguna-XS-2.1-GGUF", "Laguna-XS-2.1-Q4_K_M.gguf")}
LAGUNA_REPO = re.compile(r"/laguna-(xs|s)-2\.1(-|$)", re.IGNORECASE)


class Located(NamedTuple):
    weights: Path  # a GGUF file, a safetensors file or an index of shards
    files: Files = ON_DISK
    drafter: str | None = None  # the hub name of the model's own drafter

    @property
    def is_gguf(self) -> bool:
        return self.weights.name != INDEX and self.weights.suffix != ".safetensors"


def locate(
    name: str | os.PathLike[str],
    *,
    drafter: bool,
    vet: Callable[[Path], object],
    headers_only: bool,
) -> Located:
    """Something on disk wins over an alias or a hub name of the same spelling."""
    text = os.fspath(name)
    # Links stay unresolved: those of the hub cache lead to files with no names or neighbours.
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)
    if text and os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        return Located(local_weights(path.absolute(), drafter))
    if text.lower() == "laguna-s":
        raise ShoalError(
            "laguna-s is not available yet. Use laguna-xs, or name a Laguna S file yourself."
        )
    hub_name = ALIASES.get(text.lower()) or parse_hub_name(text)
    if hub_name is None or not isinstance(name, str):
        raise ShoalError(
            f'"{shown(text)}" does not exist. Name a GGUF file, a folder, a Hugging Face model '
            f"as owner/repo[:file][@revision], or {', '.join(ALIASES)}."
        )
    if drafter and text.lower() in ALIASES:
        hub_name = HubName(own_drafter(hub_name.repo) or hub_name.repo)
    weights, files = fetch(hub_name, drafter=drafter, vet=vet, headers_only=headers_only)
    return Located(weights, files, own_drafter(hub_name.repo))


def own_drafter(repo: str) -> str | None:
    match = LAGUNA_REPO.search(repo)
    return f"poolside/Laguna-{match[1].upper()}-2.1-DFlash" if match else None


def local_weights(path: Path, drafter: bool) -> Path:
    if not path.is_dir():
        if path.name == CONFIG or (path.suffix == ".safetensors" and "-of-" in path.name):
            return local_weights(path.parent, drafter)
        return path
    # Dot files include the `._NAME.gguf` that macOS leaves on other systems' disks.
    files = [file.name for file in path.iterdir() if not file.name.startswith(".")]
    return path / choose_weights(files, drafter=drafter, place=str(path), joiner=os.sep)
