"""How much of a prefill chunk runs between two rounds of the other requests."""

from __future__ import annotations

TURN_SECONDS = 0.1
_LEAST_LAYERS = 4  # one of Laguna's full layers and its sliding ones, so that turns are alike


class Pacer:
    """Sizes each turn by how long the last took. A pause changes none of a chunk's bits."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._layers = _LEAST_LAYERS
        self._began: float | None = None

    def layers(self, now: float, left: int) -> int:
        """For a turn that begins now, where the chunk has `left` to go."""
        if self._began is not None:
            fitting = self._layers * TURN_SECONDS / max(now - self._began, 1e-6)
            self._layers = max(int(fitting) // _LEAST_LAYERS, 1) * _LEAST_LAYERS
        self._layers, self._began = min(self._layers, left), now
        return self._layers
