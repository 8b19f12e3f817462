"""Turns tokens into text as they arrive."""

import codecs

from shoal.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of a character until all have come; if they never do, they are lost."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, token: int) -> str:
        if self._tokenizer.is_control(token):
            self._decoder.reset()
        return self._decoder.decode(self._tokenizer.token_bytes(token))
