"""The settings of a loaded model, and the sampling parameters of one request.

Keywords, flags and the reference page all come from here.
"""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from shoal.errors import ShoalError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_DRAFT_TOKENS = 63
MAX_CONCURRENT = 64
MAX_GPUS = 64
MAX_TEMPLATE_LENGTH = 1_000_000
_PAGE_TOKENS = 64  # as in the kernels, whose import would slow --help
LEAST_ATTENDED = 4 * _PAGE_TOKENS  # the first page, two recent ones, and one that is chosen

_BYTE_UNITS = {
    "": 2**30,
    "g": 2**30,
    "gib": 2**30,
    "gb": 10**9,
    "m": 2**20,
    "mib": 2**20,
    "mb": 10**6,
}


class Attend(NamedTuple):
    """A query reads all of a context of up to `dense` tokens, and `budget` of a longer one."""

    dense: int
    budget: int
    recent: bool = False  # the latest tokens, and not the best


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class Settings:
    """Values are held as the user wrote them; the properties give them as numbers."""

    model: str | PathLike[str] = _setting(  # noqa: RUF009
        DEFAULT_MODEL, "An alias (laguna-xs, laguna-s), a hub name, a folder or a GGUF file."
    )
    draft: str | PathLike[str] = _setting(  # noqa: RUF009
        "auto", "auto (the model's own drafter and lookup), none, lookup, or a drafter's name."
    )
    device: str = _setting("auto", "auto, cuda or cpu.")
    gpus: int = _setting(1, "GPUs to split the model over; with --device cpu, ranks or stages.")
    exchange: str = _setting(
        "auto", "Between GPUs: auto (the quickest route), nccl, gloo, or none (one shard alone)."
    )
    context: int | str | None = _setting(
        None, "Tokens of prompt and reply, such as 32k. Default: the model's, or what fits."
    )
    vram: int | str | None = _setting(
        None, "Cap on GPU memory, such as 23.5GiB, or each card's: 24GiB,12GiB. Default: all free."
    )
    kv_bits: int | str = _setting(
        "auto", "16, 8, 4, or auto: the most at which the whole context stays on the card."
    )
    kv_pool: int | str = _setting(
        "auto", "Tokens of full-attention KV on the GPU; the rest are in RAM. auto: all that fit."
    )
    attend: int | str = _setting(
        "auto", "Tokens a query reads: all, a number, recent:N, or auto (all to 32k, then 8k)."
    )
    prefill: str = _setting(
        "exact", "exact, or fast, which approximates all but the last 2k tokens of a long prompt."
    )
    residency: str = _setting("draft", "Which pages a small pool keeps: draft or lru.")
    draft_tokens: int | str = _setting("auto", "Drafts to verify each round: auto, or a number.")
    max_concurrent: int = _setting(4, "Requests that are decoded together.")
    cache_ram: int | str | None = _setting(
        None, "RAM for reusable prefixes; 0 reuses none. Default: a quarter of what is free."
    )
    cache_dir: str | PathLike[str] | None = _setting(  # noqa: RUF009
        None, "A folder that keeps prefixes across restarts. Default: none are kept."
    )
    cache_disk: int | str = _setting("32GiB", "Cap on what --cache-dir holds.")
    chat_template: str | PathLike[str] | None = _setting(  # noqa: RUF009
        None, "A Jinja file to use as the chat template. Default: the model's own."
    )
    expert_cache: int | str = _setting(
        "auto", "GPU memory for routed experts; the rest are in RAM. auto: all that the KV leaves."
    )
    split: str = _setting(
        "auto", "With --gpus: tensor, layers, or auto (tensor on like cards, else layers)."
    )

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | PathLike):
            raise ShoalError(f"--model is {self.model!r}. Give an alias, a hub name or a path.")
        if not isinstance(self.draft, str | PathLike):
            raise ShoalError(f"--draft is {self.draft!r}. Use auto, none, lookup, or a name.")
        if self.device not in ("auto", "cuda", "cpu"):
            raise ShoalError(f"--device is {self.device!r}. Use auto, cuda or cpu.")
        if type(self.max_concurrent) is not int or not 1 <= self.max_concurrent <= MAX_CONCURRENT:
            raise ShoalError(
                f"--max-concurrent is {self.max_concurrent!r}. Use 1 to {MAX_CONCURRENT}."
            )
        if type(self.gpus) is not int or not 1 <= self.gpus <= MAX_GPUS:
            raise ShoalError(f"--gpus is {self.gpus!r}. Use 1 to {MAX_GPUS}.")
        if self.exchange not in ("auto", "nccl", "gloo", "none"):
            raise ShoalError(f"--exchange is {self.exchange!r}. Use auto, nccl, gloo or none.")
        if self.split not in ("auto", "tensor", "layers"):
            raise ShoalError(f"--split is {self.split!r}. Use auto, tensor or layers.")
        if self.split == "layers" and self.exchange != "auto":
            raise ShoalError("--exchange is for --split tensor, not layers. Drop one of the two.")
        if self.prefill not in ("exact", "fast"):
            raise ShoalError(f"--prefill is {self.prefill!r}. Use exact or fast.")
        if self.residency not in ("draft", "lru"):
            raise ShoalError(f"--residency is {self.residency!r}. Use draft or lru.")
        _ = self.context_tokens, self.vram_bytes, self.cache_ram_bytes, self.fixed_drafts
        if self.cache_path and self.cache_ram_bytes == 0:
            raise ShoalError("--cache-dir needs reuse, which --cache-ram 0 turns off. Drop one.")
        _ = self.cache_disk_bytes, self.fixed_kv_bits, self.pool_tokens, self.attended
        _ = self.expert_cache_bytes

    @property
    def context_tokens(self) -> int | None:
        return None if self.context is None else parse_tokens("--context", self.context, least=2)

    @property
    def vram_bytes(self) -> int | None:
        """The cap, or the smallest of those listed."""
        return min(self.vram_caps, default=None)

    @property
    def vram_caps(self) -> tuple[int, ...]:
        """A cap for each card, or none at all."""
        if self.vram is None:
            return ()
        listed = self.vram.split(",") if isinstance(self.vram, str) else [self.vram]
        caps = tuple(parse_bytes("--vram", cap, least=1) for cap in listed)
        if len(caps) not in (1, self.gpus):
            raise ShoalError(
                f"--vram lists {len(caps)} caps, and --gpus is {self.gpus}. Use --gpus "
                f"{len(caps)}, or give one size such as 23.5GiB."
            )
        return caps * (self.gpus // len(caps))

    @property
    def cache_ram_bytes(self) -> int | None:
        return None if self.cache_ram is None else parse_bytes("--cache-ram", self.cache_ram)

    @property
    def expert_cache_bytes(self) -> int | None:
        auto = str(self.expert_cache).strip() == "auto"
        return None if auto else parse_bytes("--expert-cache", self.expert_cache, auto=True)

    @property
    def cache_path(self) -> Path | None:
        if self.cache_dir is None:
            return None
        if not isinstance(self.cache_dir, str | PathLike) or not self.cache_dir:
            raise ShoalError(f"--cache-dir is {self.cache_dir!r}. Give the path of a folder.")
        return Path(self.cache_dir).expanduser().absolute()

    def read_chat_template(self) -> str | None:
        """The text of the file that `chat_template` names, if it names one."""
        if (given := self.chat_template) is None:
            return None
        problem = "it is no path"
        if isinstance(given, str | PathLike):
            try:
                with Path(given).expanduser().open(encoding="utf-8-sig") as file:
                    text = file.read(MAX_TEMPLATE_LENGTH + 1)
            except OSError as error:
                problem = str(error.strerror).lower()
            except ValueError:
                problem = "it is not UTF-8 text"
            else:
                if text.strip() and len(text) <= MAX_TEMPLATE_LENGTH:
                    return text
                problem = f"it is empty, or over {MAX_TEMPLATE_LENGTH:,} characters"
        raise ShoalError(
            f"--chat-template is {str(given)!r:.200}: {problem}. Give the path of a Jinja file."
        )

    @property
    def cache_disk_bytes(self) -> int:
        return parse_bytes("--cache-disk", self.cache_disk, least=1)

    @property
    def fixed_kv_bits(self) -> int | None:
        text = str(self.kv_bits).strip()
        if text not in ("auto", "16", "8", "4"):
            raise ShoalError(f"--kv-bits is {text!r}. Use auto, 16, 8 or 4.")
        return None if text == "auto" else int(text)

    @property
    def pool_tokens(self) -> int | None:
        if str(self.kv_pool).strip() == "auto":
            return None
        return parse_tokens("--kv-pool", self.kv_pool, least=_PAGE_TOKENS, auto=True)

    @property
    def attended(self) -> Attend | None:
        """None if every query reads everything."""
        text = str(self.attend).strip()
        if text in ("auto", "all"):
            return Attend(32768, 8192) if text == "auto" else None
        try:
            tokens = parse_tokens("", text.removeprefix("recent:"), least=LEAST_ATTENDED)
        except ShoalError:
            raise ShoalError(
                f"--attend is {text!r}. Use auto, all, a number of tokens such as 8k "
                f"(at least {LEAST_ATTENDED}), or recent:8k."
            ) from None
        tokens -= tokens % _PAGE_TOKENS
        return Attend(tokens, tokens, text.startswith("recent:"))

    @property
    def fixed_drafts(self) -> int | None:
        text = str(self.draft_tokens).strip()
        if text == "auto":
            return None
        if not re.fullmatch(r"\d{1,2}", text) or int(text) > MAX_DRAFT_TOKENS:
            raise ShoalError(
                f"--draft-tokens is {text!r}. Use auto, or a number from 0 to {MAX_DRAFT_TOKENS}."
            )
        return int(text)


class SettingsKeywords(TypedDict, total=False):
    """The fields of `Settings` but `model`, as editors and type checkers see them in `LLM(...)`."""

    draft: str | PathLike[str]
    device: str
    gpus: int
    exchange: str
    context: int | str | None
    vram: int | str | None
    kv_bits: int | str
    kv_pool: int | str
    attend: int | str
    prefill: str
    residency: str
    draft_tokens: int | str
    max_concurrent: int
    cache_ram: int | str | None
    cache_dir: str | PathLike[str] | None
    cache_disk: int | str
    chat_template: str | PathLike[str] | None
    expert_cache: int | str
    split: str


def parse_bytes(flag: str, value: int | str, *, least: int = 0, auto: bool = False) -> int:
    """An integer counts bytes; text without a unit counts GiB. `auto` is for the error to offer."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([a-z]*)", str(value).strip().lower())
    size = -1
    if type(value) is int:
        size = value
    elif match and match[2] in _BYTE_UNITS:
        size = int(float(match[1]) * _BYTE_UNITS[match[2]])
    if size < least:
        raise ShoalError(
            f"{flag} is {value!r}. Give a size such as 23.5GiB or 8000MiB{', or auto' * auto}."
        )
    return size


def parse_tokens(flag: str, value: int | str, *, least: int = 1, auto: bool = False) -> int:
    """A count of tokens, where k stands for 1,024 and m for 1,048,576."""
    match = re.fullmatch(r"(\d{1,10}) ?([km]?)", re.sub("[,_]", "", str(value)).strip().lower())
    tokens = int(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else -1
    if tokens < least:
        raise ShoalError(
            f"{flag} is {value!r}. Give a whole number of tokens, at least {least}, written like "
            f"8192 or 256k{', or auto' * auto}."
        )
    return tokens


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
