"""How one request's tokens are chosen, and when it ends."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shoal.errors import ShoalError

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

# Each number's least value, greatest value, and the value that switches it off.
_REALS = {
    "temperature": (0, 100, 1.0),
    "top_p": (0, 1, 1.0),
    "min_p": (0, 1, 0.0),
    "repetition_penalty": (0.01, 100, 1.0),
    "presence_penalty": (-100, 100, 0.0),
    "frequency_penalty": (-100, 100, 0.0),
}
_INTEGERS = {
    "top_k": (-1, 2**31 - 1, 0),
    "seed": (-(2**63), 2**64 - 1, None),
    "max_tokens": (1, 2**63 - 1, None),
    "logprobs": (0, MAX_LOGPROBS, None),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Unset values come from the checkpoint, and failing that are switched off.

    Logits pass through the penalties, `logit_bias`, `temperature`, `top_k`, `top_p` and `min_p`,
    in that order.
    """

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 or -1 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # for tokens in the prompt or the reply
    presence_penalty: float | None = None  # for tokens in the reply
    frequency_penalty: float | None = None  # for each time a token is in the reply
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    max_tokens: int | None = None  # unset: until the context is full
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's log-probability, and this many alternatives

    def __post_init__(self) -> None:
        for kind, limits in ((float, _REALS), (int, _INTEGERS)):
            for name, (least, most, _) in limits.items():
                if (value := getattr(self, name)) is not None:
                    _require_number(name, value, kind, least, most)
        if not isinstance(self.logit_bias or {}, Mapping):
            raise ShoalError("logit_bias must map token ids to numbers, such as {42: -5.0}.")
        for token, bias in (self.logit_bias or {}).items():
            _require_number("A token id in logit_bias", token, int, 0, 2**31 - 1)
            if bias != -math.inf:
                _require_number(f"logit_bias[{token}]", bias, float, -1e9, 1e9)
        if (
            not isinstance(self.stop or "", Sequence)
            or len(self.stop_strings) > MAX_STOP_STRINGS
            or not all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in self.stop_strings)
        ):
            raise ShoalError(
                f"stop must be a string or a list of at most {MAX_STOP_STRINGS} strings, "
                f"each of at most {MAX_STOP_LENGTH} characters."
            )

    @property
    def stop_strings(self) -> tuple[str, ...]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return tuple(stop for stop in stops if stop != "")

    def resolved(self, defaults: Mapping[str, float]) -> SamplingParams:
        """These parameters with every sampling value set, and a fresh seed if there was none."""
        values: dict[str, Any] = {name: off for name, (*_, off) in (_REALS | _INTEGERS).items()}
        values |= {"seed": secrets.randbits(63), **defaults}
        return replace(self, **{k: v for k, v in values.items() if getattr(self, k) is None})


def _require_number(name: str, value: Any, kind: type, least: float, most: float) -> None:
    numeric = isinstance(value, int | kind) and not isinstance(value, bool)
    if not numeric or not least <= value <= most:
        noun = "a whole number" if kind is int else "a number"
        raise ShoalError(f"{name} is {value!r:.40}; it must be {noun} from {least} to {most}.")
