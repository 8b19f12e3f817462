"""Opens a model or a drafter by name: reads and checks its headers, and leaves the weights be."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.checkpoint import gguf_names, gguf_spec, json_spec, safetensors_names
from shoal.checkpoint.choice import CONFIG
from shoal.checkpoint.contents import Checkpoint, DraftCheckpoint
from shoal.checkpoint.faults import shown
from shoal.checkpoint.fields import read_json
from shoal.checkpoint.gguf_file import GgufFile
from shoal.checkpoint.names import locate
from shoal.checkpoint.safetensors_file import read_safetensors
from shoal.checkpoint.shapes import Ledger
from shoal.checkpoint.spec import ModelSpec
from shoal.checkpoint.text_config import text_from_folder, text_from_gguf
from shoal.errors import ShoalError
from shoal.progress import Progress, silent


def open_model(name: str | os.PathLike[str], progress: Progress = silent) -> Checkpoint:
    """Open a path, a hub name (`owner/repo[:file][@revision]`) or an alias."""

    def read_spec(config: Path) -> ModelSpec:
        return json_spec.model_spec(read_json(config))

    with readable(name):
        found = locate(name, drafter=False, vet=read_spec)
        if found.is_gguf:
            file = GgufFile(found.weights)
            spec = gguf_spec.model_spec(file)
            tensors = gguf_names.model_tensors(file, spec)
            text = text_from_gguf(file.metadata, spec)
        else:
            config = read_json(found.weights.with_name(CONFIG))
            spec = json_spec.model_spec(config)
            ledger = Ledger(found.weights.parent, read_safetensors(found.weights, progress))
            tied = config.flag("tie_word_embeddings", False)
            tensors = safetensors_names.model_tensors(ledger, spec, tied=tied)
            text = text_from_folder(config, spec)
    drafter = found.drafter if spec.architecture == "laguna" else None
    return Checkpoint(os.fspath(name), spec, tensors, text, drafter)


def open_drafter(
    name: str | os.PathLike[str], target: ModelSpec, progress: Progress = silent
) -> DraftCheckpoint:
    """Open a DFlash drafter, named like a model, and check that it fits `target`."""
    with readable(name):
        found = locate(
            name, drafter=True, vet=lambda config: json_spec.draft_spec(read_json(config), target)
        )
        if found.is_gguf:
            file = GgufFile(found.weights)
            spec = gguf_spec.draft_spec(file, target)
            tensors = gguf_names.draft_tensors(file, spec)
        else:
            spec = json_spec.draft_spec(read_json(found.weights.with_name(CONFIG)), target)
            ledger = Ledger(found.weights.parent, read_safetensors(found.weights, progress))
            tensors = safetensors_names.draft_tensors(ledger, spec)
    return DraftCheckpoint(os.fspath(name), spec, tensors)


@contextmanager
def readable(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShoalError(
            f"Cannot read {error.filename or shown(os.fspath(name))}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from None
