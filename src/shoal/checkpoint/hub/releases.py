"""poolside's releases: their aliases, and which drafter fits which weights.

Some INT4 releases rotate the residual stream, and a drafter made for the other basis is never
right. No header tells a drafter's basis, so this goes by repository and revision.
"""

import re

from shoal.checkpoint.hub.client import HubName

_XS, _S = "poolside/Laguna-XS-2.1", "poolside/Laguna-S-2.1"
_UNSLOTH_S = "unsloth/Laguna-S-2.1-GGUF"
_FAMILY = re.compile(r"/laguna-(xs|s)-2\.1(-|$)", re.IGNORECASE)
_LEAST_DIGITS = 7

ALIASES = {
    "laguna-xs": HubName(f"{_XS}-GGUF", "Laguna-XS-2.1-Q4_K_M.gguf", "1a37c0a5", or_main=True),
    "laguna-s": HubName(f"{_S}-INT4", revision="4bbfc285"),
}
# What an alias stands for where its own weights do not fit, from the largest file to the smallest.
SMALLER = {
    "laguna-s": (
        HubName(f"{_S}-GGUF", "laguna-s-2.1-Q4_K_M.gguf", "706fa697"),
        *(HubName(_UNSLOTH_S, kind) for kind in ("UD-IQ4_XS", "UD-IQ3_S", "UD-Q2_K_XL")),
    )
}
# In both tables the first match counts, and a name with no revision stands for them all.
_DRAFTERS = {
    HubName(f"{_XS}-INT4"): HubName(f"{_XS}-DFlash-INT4"),
    HubName(f"{_S}-INT4", revision="4bbfc285"): HubName(f"{_S}-DFlash-INT4", revision="5e07c246"),
    HubName(f"{_S}-INT4", revision="67dbeda4"): HubName(f"{_S}-DFlash-INT4", revision="f6b32f4f"),
    HubName(f"{_S}-INT4"): HubName(f"{_S}-DFlash-INT4"),
}
_ROTATED = {
    HubName(f"{_XS}-INT4"): True,
    HubName(f"{_XS}-DFlash-INT4"): True,
    HubName(f"{_S}-INT4", revision="4bbfc285"): True,
    HubName(f"{_S}-DFlash-INT4", revision="5e07c246"): True,
    HubName(f"{_S}-INT4", revision="67dbeda4"): False,
    HubName(f"{_S}-DFlash-INT4", revision="f6b32f4f"): False,
    HubName(f"{_S}-DFlash-NVFP4", revision="72379475"): False,
    **{HubName(size + kind): False for size in (_XS, _S) for kind in ("", "-GGUF", "-DFlash")},
}


def own_drafter(model: HubName) -> HubName | None:
    size = _size(model)
    plain = HubName(f"poolside/Laguna-{size}-2.1-DFlash") if size else None
    return next((drafter for known, drafter in _DRAFTERS.items() if _is(model, known)), plain)


def mismatch(model: HubName, drafter: HubName) -> str | None:
    """Why the drafter cannot fit the model, if that is known."""
    sizes, rotated = (_size(model), _size(drafter)), (_rotated(model), _rotated(drafter))
    if all(sizes) and sizes[0] != sizes[1]:
        return f"it was made for Laguna {sizes[1]}"
    if None not in rotated and rotated[0] != rotated[1]:
        return f"it was made for {'unrotated' if rotated[0] else 'rotated'} weights"
    return None


def _size(name: HubName) -> str | None:
    match = _FAMILY.search(name.repo)
    return match[1].upper() if match else None


def _rotated(name: HubName) -> bool | None:
    return next((rotated for known, rotated in _ROTATED.items() if _is(name, known)), None)


def _is(name: HubName, known: HubName) -> bool:
    given, wanted = name.revision or "", known.revision
    same = not wanted or (len(given) >= _LEAST_DIGITS and wanted.startswith(given[: len(wanted)]))
    return same and name.repo.lower() == known.repo.lower()
