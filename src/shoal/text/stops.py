"""Finds stop strings in a stream, and lets no part of one through."""

from collections.abc import Sequence

from shoal.text.piece import Piece


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._held: list[Piece] = []
        self._text = ""  # of the held pieces

    def feed(self, piece: Piece) -> list[Piece]:
        """The pieces that can now be shown. Nothing may be fed after a match."""
        self._held.append(piece)
        text = self._text = self._text + piece.text
        # The first to be completed wins, as it would if every character were a token.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.matched = min(found)
            released = self._release(start)
            self.flush()
            return released
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        return self._release(next(starts, len(text)) if self._stops else len(text))

    def flush(self) -> list[Piece]:
        """Whatever was held, now that no more is coming."""
        return self._release(len(self._text))

    def _release(self, characters: int) -> list[Piece]:
        released = []
        while characters:
            piece = self._held[0]
            if len(piece.text) <= characters:
                del self._held[0]
            elif piece.control is not None and self.matched is None:
                break  # a parser downstream needs a control token whole
            else:
                self._held[0] = piece._replace(text=piece.text[characters:], control=None)
                piece = piece._replace(text=piece.text[:characters], control=None)
            released.append(piece)
            characters -= len(piece.text)
            self._text = self._text[len(piece.text) :]
        return released
