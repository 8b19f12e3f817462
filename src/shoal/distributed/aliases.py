"""Which weights an alias stands for on this machine: the largest of its files that fits."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from shoal.checkpoint.hub.cache import find_cached
from shoal.checkpoint.hub.releases import ALIASES, SMALLER
from shoal.checkpoint.locate import existing
from shoal.config import Settings
from shoal.engine.plan import DoesNotFitError
from shoal.errors import ShoalError

T = TypeVar("T")
log = logging.getLogger("shoal")


def first_that_fits(settings: Settings, attempt: Callable[[Settings], T]) -> T:
    """What `attempt` gives for the model or, if that raises DoesNotFitError, for a smaller file.

    Once one of an alias's files is downloaded, no other is picked unless it is downloaded too. So
    a change in free memory never starts a second download of tens of gigabytes.
    """
    alias = str(settings.model).lower()
    # A drafter that the user names was made for one file's residual stream.
    if alias not in SMALLER or existing(settings.model) or not _follows_the_model(settings):
        return attempt(settings)
    own, smaller = ALIASES[alias], SMALLER[alias]
    cached = [name for name in (own, *smaller) if find_cached(name, drafter=False)]
    refusal: DoesNotFitError | None = None
    for name in cached or (own, *smaller):
        try:
            result = attempt(settings if name == own else replace(settings, model=str(name)))
        except DoesNotFitError as error:
            refusal = refusal or error
        except ShoalError:
            if not refusal:
                raise
        else:
            if name != own:
                why = "does not fit" if refusal else "is not downloaded"
                log.warning("%s means %s here, since %s %s.", alias, name, own, why)
            return result
    for name in smaller if cached else ():
        with suppress(ShoalError):
            attempt(replace(settings, model=str(name)))
            refusal = DoesNotFitError(f"{refusal} A smaller file would fit: -m {name}")
            break
    assert refusal
    raise refusal


def _follows_the_model(settings: Settings) -> bool:
    return settings.draft in ("auto", "none", "lookup")
