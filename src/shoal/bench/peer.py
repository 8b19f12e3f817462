"""`shoal bench --peer`: runs llama.cpp's `llama-bench` on the same GGUF file."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.bench.timing import PREFILL_TOKENS, SHORT_CONTEXT
from shoal.checkpoint.contents import Checkpoint
from shoal.checkpoint.faults import shown
from shoal.errors import ShoalError

_STEPS = 128
_REPEATS = 5  # llama-bench's first two runs are slow, until it has captured its CUDA graph
_ANSWER_S = 60
# For each of our timings, llama-bench's test: tokens of prompt, of reply, and of earlier context.
_TESTS = {
    "Plain step, greedy": (0, _STEPS, SHORT_CONTEXT),
    "Verify only, 8 rows": (8, 0, SHORT_CONTEXT),
    "Verify only, 16 rows": (16, 0, SHORT_CONTEXT),
    f"Prefill of {PREFILL_TOKENS:,} tokens": (PREFILL_TOKENS, 0, 0),
}
_REMEDY = "Give the llama-bench of a recent llama.cpp."

CAVEATS = (
    "Both read the same file, with random tokens, and include the host's time.",
    "llama-bench samples nothing, and computes logits for a batch's last row only. "
    "shoal does both for every row of a step or round.",
    "llama-bench has no drafter, so whole rounds have no counterpart.",
    "llama.cpp keeps 16-bit KV and has no memory cap. shoal follows --kv-bits and --vram.",
)


class Peer:
    def __init__(self, program: Path, gpu: bool) -> None:
        """Refuses at once a program that is not a llama-bench for this kind of device."""
        found = shutil.which(program.absolute() if program.exists() else program)
        if found is None:
            raise ShoalError(f"--peer is {program}, which is not a program. {_REMEDY}")
        self._program, self._gpu = found, gpu
        _, listed, devices = self._run(["--list-devices"], _ANSWER_S).partition("devices:")
        if not listed:
            raise ShoalError(f"{found} did not list its devices, as llama-bench does. {_REMEDY}")
        if gpu and not re.search(r"\w+\d: ", devices):
            raise ShoalError(f"{found} sees no GPU. Build llama.cpp with -DGGML_CUDA=ON.")

    def measure(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Its version, its flags, and its milliseconds under the names of our timings."""
        place = "-ngl 99 -sm none" if self._gpu else "-ngl 0 -dev none"
        flags = (
            f"-fa on {place} -ub 2048 -p 8,16,{PREFILL_TOKENS} -n {_STEPS} "
            f"-d 0,{SHORT_CONTEXT} -r {_REPEATS}"
        )
        output = self._run(["-m", _gguf_of(checkpoint), *flags.split(), "-o", "json"])
        try:
            rows = {(r["n_prompt"], r["n_gen"], r["n_depth"]): r for r in json.loads(output)}
            ms = {
                name: statistics.median(rows[test]["samples_ns"]) / 1e6 / max(test[1], 1)
                for name, test in _TESTS.items()
            }
            if not all(0 < each < math.inf for each in ms.values()):
                raise ValueError(ms)
            version = shown(next(iter(rows.values()))["build_commit"])
        except (LookupError, TypeError, ValueError):
            raise ShoalError(
                f"{self._program} did not print the timings asked for, but "
                f'"{shown(" ".join(output.split()))}". {_REMEDY}'
            ) from None
        return {"name": "llama.cpp", "version": version, "flags": flags, "ms": ms}

    def _run(self, arguments: Sequence[str], timeout_s: float | None = None) -> str:
        try:
            done = subprocess.run(
                [self._program, *arguments], stdin=subprocess.DEVNULL, capture_output=True,
                text=True, errors="replace", timeout=timeout_s,
            )  # fmt: skip
        except OSError as error:
            raise ShoalError(f"Cannot run {self._program}: {error.strerror}. {_REMEDY}") from None
        except subprocess.TimeoutExpired:
            raise ShoalError(f"{self._program} did not answer. {_REMEDY}") from None
        if done.returncode:
            said = " / ".join(map(shown, done.stderr.strip().splitlines()[-3:])) or "no message"
            raise ShoalError(
                f"{self._program} failed with status {done.returncode} ({said}). Check that it "
                "runs by itself, knows this model, and has the memory for it."
            )
        return done.stdout


def compared(peer: dict[str, Any], figures: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The peer's report, with its time divided by ours for each timing that both have."""
    ratios = {f["name"]: peer["ms"][f["name"]] / f["ms"] for f in figures if f["name"] in _TESTS}
    return peer | {"ratios": ratios, "caveats": CAVEATS}


def _gguf_of(checkpoint: Checkpoint) -> str:
    """The model's GGUF file, or the first part of a split one."""
    path = min(extent.path for tensor in checkpoint.tensors.values() for extent in tensor.extents)
    if path.suffix == ".safetensors":
        raise ShoalError(
            f"llama.cpp reads only GGUF, and {checkpoint.name} is safetensors. "
            "Name a GGUF file with --model, or leave --peer out."
        )
    if "," in os.fspath(path):
        raise ShoalError(f"llama-bench would split {path} at its comma. Rename it.")
    return os.fspath(path)
