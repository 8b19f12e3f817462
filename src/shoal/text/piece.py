"""The unit in which a reply is streamed."""

from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content"]


class Piece(NamedTuple):
    """Some of a reply's text: never empty, and never part of a character."""

    kind: Kind
    text: str
    drafted: bool = False  # its tokens were accepted drafts
    control: int | None = None  # the token's id, where the piece is one control token
