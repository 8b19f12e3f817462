"""`shoal bench soak`: a server under mixed traffic."""

from __future__ import annotations

from contextlib import ExitStack
from importlib.util import find_spec
from typing import Annotated

import typer

from shoal.bench import reports
from shoal.bench.soak_traffic import LEAST_CONTEXT
from shoal.cli.bench.common import JsonFile, free_port, own_cache_dir
from shoal.cli.bench.synthetic import (
    SyntheticDrafter,
    SyntheticFolder,
    SyntheticModel,
    with_synthetic,
)
from shoal.cli.local_server import started_server
from shoal.cli.options import with_settings
from shoal.cli.progress import ProgressDisplay
from shoal.config import Settings
from shoal.errors import ShoalError


@with_settings
def soak(
    settings: Settings,
    seconds: Annotated[int, typer.Option(min=1, help="How long the clients go on sending.")] = 60,
    seed: Annotated[int, typer.Option(help="The same seed gives the same requests.")] = 0,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds after which a request counts as failed.")
    ] = 300,
    synthetic: SyntheticFolder = None,
    synthetic_model: SyntheticModel = "xs",
    synthetic_drafter: SyntheticDrafter = "q4_0",
    json_file: JsonFile = None,
) -> None:
    """Start a server, and report its errors, pauses and memory under six clients' mixed traffic.

    With --cache-dir, what the server wrote there is removed afterwards.
    """
    reports.check_outputs(json_file, None)
    _check_context(settings.context_tokens or LEAST_CONTEXT)
    if find_spec("psutil") is None:
        raise ShoalError("This benchmark needs shoal's bench extra: pip install psutil")
    from shoal.bench.soak import DeviceMemory, Soak, server_process, show

    settings = with_synthetic(settings, synthetic, synthetic_drafter, synthetic_model)
    port, memory = free_port(), DeviceMemory()
    with ExitStack() as stack:
        settings = stack.enter_context(own_cache_dir(settings))
        if _uses_gpu(settings):
            stack.enter_context(memory)
        model = stack.enter_context(
            started_server(f"http://127.0.0.1:{port}", None, settings, None)
        )
        _check_context(model.context)
        server = server_process()
        with ProgressDisplay() as bar:
            figures = Soak(port, model.context, settings.max_concurrent, timeout).run(
                server, seconds, seed, lambda done: bar("Sending requests", int(done), seconds)
            )
        peak = memory.peak()
    report = {
        "bench": "soak",
        "label": reports.as_label(reports.kv_flags(settings)),
        "model": str(settings.model),
        "synthetic": bool(synthetic),
        "context": model.context,
        "slots": settings.max_concurrent,
        "seed": seed,
        "peak_gpu_bytes": peak.nbytes if peak else None,
        **figures,
    }
    reports.save(report, json_file)
    show(report)
    if errors := figures["errors"]:
        raise ShoalError(
            f"The server failed under load. Its log, named above, may say why. First: {errors[0]}"
        )


def _check_context(context: int) -> None:
    if context < LEAST_CONTEXT:
        raise ShoalError(
            f"The context is {context} tokens, and this needs {LEAST_CONTEXT}. Raise --context."
        )


def _uses_gpu(settings: Settings) -> bool:
    if settings.device == "cpu":
        return False
    import torch

    return torch.cuda.is_available()
