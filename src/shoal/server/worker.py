"""The server's hold on the engine, which it can give up while idle and load again on demand."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from shoal.client import Subscription
from shoal.core import Request
from shoal.errors import EngineStoppedError, ShoalError
from shoal.llm import LLM
from shoal.server.errors import LOADING, ApiError, log

_SHUTTING_DOWN = "The server is shutting down. Try again when it is back."


class Worker:
    """With `idle_unload_s`, the model is closed once no request has needed it for that long.

    Its methods are for the event loop's thread, except `own_process` and `close`.
    """

    def __init__(self, llm: LLM, idle_unload_s: float | None = None) -> None:
        self.llm: LLM | None = llm
        self.pages_total = llm.engine.pages_total
        # Clients have been told the context, so a reload must not come back with less.
        self._settings = replace(llm.settings, context=llm.engine.context)
        self._idle_unload_s = idle_unload_s
        self._users: set[asyncio.Task[object]] = set()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._loader = ThreadPoolExecutor(1, "loader")  # one thread, so a load follows an unload
        self._loader_task: Future[None] | None = None
        self._loading: asyncio.Future[None] | None = None
        self._stopped = False
        self._collect: Callable[[], object] = gc.collect  # after a load or an unload

    @property
    def requests(self) -> Sequence[Request]:
        """Those that are running or waiting."""
        return llm.client.requests if (llm := self.llm) else []

    @property
    def pages_in_use(self) -> int:
        return llm.engine.pages_in_use if (llm := self.llm) else 0

    def memory(self) -> dict[str, int]:
        return llm.engine.memory() if (llm := self.llm) else {}

    def own_process(self) -> None:
        """Keep garbage collections short from now on, by a setting that is the whole process's."""
        self._collect = _freeze_survivors
        self._collect()

    def start(self) -> None:
        """Count the idle time from now."""
        if self._idle_unload_s is not None and self.llm and not self._users and not self._stopped:
            self._cancel_idle_timer()
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._idle_unload_s, self._unload)

    async def stop(self) -> None:
        """End every request with an error."""
        self._stopped = True
        self._cancel_idle_timer()
        if self.llm:
            self.llm.client.stop(_SHUTTING_DOWN)
        self._end_loading(EngineStoppedError(_SHUTTING_DOWN))

    def close(self) -> bool:
        """False if a thread is still inside the engine, loading it or running a step."""
        if self._loader_task and not self._loader_task.done():
            return False
        self._loader.shutdown(wait=False)
        return self.llm is None or self.llm.client.close()

    def check_running(self) -> None:
        try:
            if self._stopped:
                raise EngineStoppedError(_SHUTTING_DOWN)
            if self.llm:
                self.llm.client.check_running()
        except EngineStoppedError as error:
            raise ApiError.of(error) from None

    def check_health(self) -> None:
        self.check_running()
        if self._loading:
            raise ApiError(503, *LOADING)
        if self.llm and self.llm.client.stalled:
            message = "The engine has stalled: requests wait, and none moves. Restart the server."
            raise ApiError(503, message, "stalled")

    async def acquire(self) -> LLM:
        """The model, loaded if need be. It stays loaded until the calling task ends."""
        self.check_running()
        task = asyncio.current_task()
        assert task is not None
        if task not in self._users:
            self._users.add(task)
            task.add_done_callback(self._release)
        self._cancel_idle_timer()
        if self.llm is None:
            await asyncio.shield(self._loading or self._start_loading())
        assert self.llm is not None
        return self.llm

    async def subscribe(self, requests: Sequence[Request]) -> Subscription:
        """Start the requests. They are cancelled, at the latest, when the calling task ends."""
        updates = (await self.acquire()).client.subscribe(requests)
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(lambda _: updates.cancel())
        return updates

    def _release(self, task: asyncio.Task[object]) -> None:
        self._users.discard(task)
        self.start()

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _unload(self) -> None:
        llm, self.llm = self.llm, None
        assert llm is not None
        self._loader_task = self._loader.submit(_close, llm, self._collect)

    def _start_loading(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        self._loading = loop.create_future()
        self._loading.add_done_callback(asyncio.Future.exception)  # every waiter may have left

        def load() -> None:
            loop.call_soon_threadsafe(self._end_loading, self._open())

        self._loader_task = self._loader.submit(load)
        return self._loading

    def _open(self) -> LLM | ApiError:
        log.info("Loading the model again.")
        started_s = time.monotonic()
        try:
            llm = LLM(**vars(self._settings))
        except Exception as error:
            # Most likely another program has the card's memory now. The next request tries again.
            log.error("It did not load. %s", error, exc_info=not isinstance(error, ShoalError))
            return ApiError(503, f"The model was unloaded while idle, and cannot load now. {error}")
        self._collect()
        log.info("Loaded in %.1f s.", time.monotonic() - started_s)
        return llm

    def _end_loading(self, outcome: LLM | Exception) -> None:
        loading, self._loading = self._loading, None
        if isinstance(outcome, LLM):
            self.llm, self.pages_total = outcome, outcome.engine.pages_total
            self.start()
        if loading and isinstance(outcome, LLM):
            loading.set_result(None)
        elif loading and isinstance(outcome, Exception):
            loading.set_exception(outcome)


def _freeze_survivors() -> None:
    """Collect all garbage now, and leave what survives out of collections until the next call.

    A full collection stops every thread while it walks the objects of PyTorch and the model.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _close(llm: LLM, collect: Callable[[], object]) -> None:
    llm.close()
    collect()
    log.info("Unloaded the model, which was idle. The next request will load it again.")
