"""`shoal bench soak`: errors, pauses and first tokens while six clients share a server."""

from __future__ import annotations

import json
import random
import statistics
import string
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

import psutil

from shoal.bench.gpu_memory import PeakMemory
from shoal.bench.reports import Report, show_table
from shoal.bench.soak_traffic import Call, Reply, Script, conversation_range, fault_in
from shoal.errors import ShoalError

CLIENTS = 6
_POLL_S = 0.1


class _RequestError(Exception):
    pass


_FAILURES = (_RequestError, OSError, HTTPException, ValueError)


class DeviceMemory(PeakMemory):
    """The growth of the whole device's use, since the server is another process."""

    def _process_bytes(self) -> int:
        return 0


class Soak:
    """Clients of the server at `port`, which has `slots` for requests that run together."""

    def __init__(self, port: int, context: int, slots: int, timeout_s: float) -> None:
        self._port, self._context, self._slots, self._timeout_s = port, context, slots, timeout_s
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._open = 0  # requests that are sent and not yet over
        self._rows: list[Report] = []
        self._began = time.perf_counter()

    def run(
        self, server: psutil.Process, seconds: float, seed: int, tick: Callable[[float], None]
    ) -> Report:
        """Sends for `seconds`, and waits for the last replies. `tick` gets the time so far."""
        stock = self._stock(seed)
        scripts = [Script(seed, client, self._context, stock) for client in range(CLIENTS)]
        threads = [
            threading.Thread(target=self._client, args=(i, script, seconds / 20), daemon=True)
            for i, script in enumerate(scripts)
        ]
        idle_bytes = peak_bytes = _resident_bytes(server)
        self._began = time.perf_counter()
        for thread in threads:
            thread.start()
        try:
            while any(thread.is_alive() for thread in threads):
                time.sleep(_POLL_S)
                peak_bytes = max(peak_bytes, _resident_bytes(server))
                tick(min(self._now(), seconds))
                if self._now() >= seconds:
                    self._stop.set()
        finally:
            self._stop.set()
        rows = sorted(self._rows, key=lambda row: row["sent_s"])
        errors = [f"{_describe(row)}: {row['error']}" for row in rows if row["error"]]
        try:
            self._wait_until_idle()
        except _FAILURES as error:
            errors.append(f"After the last request: {error}")
        return {
            "conversation_tokens": conversation_range(self._context),
            "elapsed_s": self._now(),
            "errors": errors,
            **summarise(rows),
            "idle_ram_bytes": idle_bytes,
            "peak_ram_bytes": peak_bytes,
            "requests": rows,
        }

    def _now(self) -> float:
        return time.perf_counter() - self._began

    def _stock(self, seed: int) -> list[int]:
        """Token ids that this model has, whatever its vocabulary."""
        letters = random.Random(seed).choices(string.ascii_lowercase + " " * 6, k=20_000)
        try:
            return sorted(set(self._tokenize("".join(letters))))
        except _FAILURES as error:
            raise ShoalError(
                f"The server did not tokenize a text ({error}). See its log."
            ) from None

    def _client(self, client: int, script: Script, longest_rest_s: float) -> None:
        while True:
            call = script.next_call()
            row: Report = {
                "client": client, "kind": call.kind, "prompt_tokens": len(call.body["prompt"]),
                "cached_tokens": None, "first_token_s": None, "pause_s": None, "pause_at_s": None,
                "error": None,
            }  # fmt: skip
            try:
                with self._counted(row):
                    reply = self._stream(call, row)
                if reply:
                    row["cached_tokens"] = _cached_tokens(reply)
                    row["error"] = fault_in(call, reply)
                    script.answered(call, reply, self._tokenize)
            except Exception as error:  # a client that died unheard would pass for a success
                row["error"] = str(error) if isinstance(error, _RequestError) else repr(error)
            # Resting for as long as it waited leaves a slot free at times, on any hardware.
            rest_s = longest_rest_s if row["error"] else min(row["seconds"], longest_rest_s)
            if self._stop.wait(rest_s):
                return

    @contextmanager
    def _counted(self, row: Report) -> Iterator[None]:
        with self._lock:
            row |= {"sent_s": self._now(), "slot_free": self._open < self._slots}
            self._open += 1
        try:
            yield
        finally:
            with self._lock:
                self._open -= 1
                row["seconds"] = self._now() - row["sent_s"]
                self._rows.append(row)

    def _stream(self, call: Call, row: Report) -> Reply | None:
        """Notes the first token and the longest pause in `row`. None if the client hung up."""
        reply, frames, last_s = Reply(), 0, 0.0
        with self._ask("/v1/completions", call.body) as response:
            for line in response:
                now_s = self._now()
                if now_s - row["sent_s"] > self._timeout_s:  # keep-alives hide this from the socket
                    raise _RequestError(f"It had not ended after {self._timeout_s:g} s.")
                if line.strip() == b"data: [DONE]":
                    return reply
                if line.startswith(b"data: ") and _take(json.loads(line[6:]), reply):
                    if not frames:
                        row["first_token_s"] = now_s - row["sent_s"]
                    elif call.kind != "scoring" and now_s - last_s > (row["pause_s"] or 0):
                        row |= {"pause_s": now_s - last_s, "pause_at_s": last_s}
                    frames, last_s = frames + 1, now_s
                if frames == call.leave_after:
                    time.sleep(0 if frames else _POLL_S)  # for its prefill to begin
                    return None
        raise _RequestError("The stream was cut off before its end.")

    @contextmanager
    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection("127.0.0.1", self._port, self._timeout_s)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            with connection.getresponse() as response:
                if response.status != 200:
                    text = response.read(300).decode(errors="replace")
                    raise _RequestError(f"{path} gave status {response.status}: {text}")
                yield response

    def _tokenize(self, text: str) -> list[int]:
        with self._ask("/tokenize", {"prompt": text, "add_special_tokens": False}) as response:
            return list(json.load(response)["tokens"])

    def _wait_until_idle(self) -> None:
        """With its clients gone, a server must be healthy and hold no request."""
        deadline_s = self._now() + self._timeout_s
        while True:
            with self._ask("/health"), self._ask("/status") as response:
                held = len(json.load(response)["requests"])
            if not held:
                return
            if self._now() > deadline_s:
                raise _RequestError(f"The server still holds {held} whose clients have gone.")
            time.sleep(_POLL_S)


def _take(frame: dict[str, Any], reply: Reply) -> bool:
    """Adds a frame to the reply. False if it is only a keep-alive, or the usage."""
    if "error" in frame:
        raise _RequestError(frame["error"]["message"])
    reply.usage = frame.get("usage") or reply.usage
    if not frame["choices"]:
        return False
    choice = frame["choices"][0]
    scores = choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
    reply.text += choice["text"]
    reply.logprobs += scores
    return bool(choice["text"] or scores or choice["finish_reason"])


def _cached_tokens(reply: Reply) -> int:
    return int(reply.usage.get("prompt_tokens_details", {}).get("cached_tokens", 0))


def server_process() -> psutil.Process:
    """The `shoal serve` that this process started."""
    (server,) = (child for child in psutil.Process().children() if "serve" in child.cmdline())
    return server


def _resident_bytes(server: psutil.Process) -> int:
    """Of the server and its other ranks. 0 once it has ended, which its clients will report."""
    with suppress(psutil.Error):
        return sum(p.memory_info().rss for p in (server, *server.children(recursive=True)))
    return 0


def _describe(row: Report) -> str:
    return (
        f"Client {row['client']} at {row['sent_s']:.1f} s "
        f"({row['kind']}, {row['prompt_tokens']:,} tokens)"
    )


def summarise(rows: list[Report]) -> Report:
    def figures(chosen: list[Report]) -> Report:
        firsts = [row["first_token_s"] for row in chosen if row["first_token_s"] is not None]
        return {
            "requests": len(chosen),
            "errors": sum(bool(row["error"]) for row in chosen),
            "median_first_token_s": statistics.median(firsts) if firsts else None,
            "longest_first_token_s": max(firsts, default=None),
            "longest_pause_s": max(filter(None, (row["pause_s"] for row in chosen)), default=None),
        }

    kinds = sorted({row["kind"] for row in rows})
    return {
        "all": figures(rows),
        "short_with_slot_free": figures(
            [row for row in rows if row["kind"] == "short" and row["slot_free"]]
        ),
        "kinds": {kind: figures([row for row in rows if row["kind"] == kind]) for kind in kinds},
    }


def show(report: Report) -> None:
    def seconds(value: float | None) -> str:
        return "-" if value is None else f"{value:.3f}"

    free, every = report["short_with_slot_free"], report["all"]
    times = ("median_first_token_s", "longest_first_token_s", "longest_pause_s")
    show_table(
        ["kind", "requests", "errors", "first token, median s", "longest, s", "longest pause, s"],
        (
            [name, str(row["requests"]), str(row["errors"]), *(seconds(row[t]) for t in times)]
            for name, row in (report["kinds"] | {"short, slot free": free, "all": every}).items()
        ),
    )
    least, most = report["conversation_tokens"]
    print(
        f"{every['requests']} requests in {report['elapsed_s']:.0f} s, with conversations of "
        f"{least:,} to {most:,} tokens. Errors: {len(report['errors'])}."
    )
    if every["longest_pause_s"] is not None:
        print(f"The longest pause was {every['longest_pause_s']:.3f} s.")
    if free["longest_first_token_s"] is None:
        print("No short request found a slot free. Raise --seconds or --max-concurrent.")
    else:
        print(
            "With a slot free, a short request's first token took at most "
            f"{free['longest_first_token_s']:.3f} s."
        )
    gpu = report["peak_gpu_bytes"]
    print(
        f"Peak memory: {report['peak_ram_bytes'] / 2**30:.2f} GiB of RAM, from "
        f"{report['idle_ram_bytes'] / 2**30:.2f} when idle"
        + (f", and {gpu / 2**30:.2f} GiB on the first GPU." if gpu else ".")
    )
