"""The SMs that this process runs on: all of the card's, or some, to stand for a smaller card.

CUDA calls such a share a green context. A kernel runs on the SMs of the context that its stream was
made in, and a graph keeps those of the stream that captured it. Nothing changes for other
processes, and the memory's bandwidth and the L2 cache stay the whole card's.
"""

from __future__ import annotations

from typing import Any

import torch

from shoal.errors import ShoalError

# `torch.cuda.Stream()` gives out the same few streams in turn, so it is those that must be held.
_POOLED_STREAMS, _PRIORITIES = 32, (0, -1)
_WITHOUT_A_GPU = 82  # an RTX 3090's, for launches that are only compiled or emulated

_held: int | None = None


def multiprocessors() -> int:
    """How many SMs this process's kernels run on. It may be called while a graph is captured."""
    return _held or (_card_sms() if torch.cuda.is_available() else _WITHOUT_A_GPU)


def hold_to_sms(count: int) -> None:
    """Call it before anything has asked PyTorch for a stream. It lasts until the process ends."""
    global _held
    from cuda.bindings import driver

    if count > (total := _card_sms()):
        raise ShoalError(f"--sms is {count}, and this card has {total}. Give at most that.")
    torch.cuda.synchronize()  # opens the card
    (card,) = _checked(driver.cuDeviceGet(torch.cuda.current_device()))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    (whole,) = _checked(driver.cuDeviceGetDevResource(card, kind))
    (share, *_), *_ = _checked(driver.cuDevSmResourceSplitByCount(1, whole, 0, count))
    if share.sm.smCount != count:
        raise ShoalError(f"This card cannot set {count} SMs apart. Use --sms {share.sm.smCount}.")
    (description,) = _checked(driver.cuDevResourceGenerateDesc([share], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    (green,) = _checked(driver.cuGreenCtxCreate(description, card, flags))
    _checked(driver.cuCtxSetCurrent(*_checked(driver.cuCtxFromGreenCtx(green))))
    pool = [torch.cuda.Stream(priority=p) for p in _PRIORITIES for _ in range(_POOLED_STREAMS)]
    if any(_sms_of(stream) != count for stream in pool):
        raise ShoalError("This process has already used the whole card. Give --sms to a new one.")
    # The default stream belongs to whichever context is current, and launching a kernel makes that
    # the whole card's. So this thread moves to a held stream: the last that the pool will reuse.
    torch.cuda.set_stream(pool[_POOLED_STREAMS - 1])
    _held = count


def _sms_of(stream: torch.cuda.Stream) -> int:
    from cuda.bindings import driver

    if stream.cuda_stream:
        failed, green = driver.cuStreamGetGreenCtx(stream.cuda_stream)
        if not failed and int(green):
            kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            return int(_checked(driver.cuGreenCtxGetDevResource(green, kind))[0].sm.smCount)
    return _card_sms()


def share_of_card() -> str:
    """Such as ", on 80 of 132 SMs", to follow the card's name. Empty unless the process is held."""
    return f", on {_held} of {_card_sms()} SMs" if _held and _held < _card_sms() else ""


def _card_sms() -> int:
    return int(torch.cuda.get_device_properties(None).multi_processor_count)


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if status:
        raise ShoalError(
            f"The driver would not set SMs apart ({status.name}). --sms needs driver 570 or later."
        )
    return values
