"""Proposers and constraints whose every move a test decides."""

from itertools import cycle

import numpy as np

from tests.engine.support import VOCAB


class Drafts:
    """Proposes whatever a function makes of the tokens so far."""

    uses_drafter, wanted = False, 0

    def __init__(self, function):
        self.function = function

    def propose(self, tokens, block, verified, accepted):
        return list(self.function(tokens))


def right_for(lengths, recorded, drafts):
    """Follows a recorded prompt and reply, but for one wrong draft after each of `lengths`."""
    lengths = cycle(lengths)

    def propose(tokens):
        truth, right = recorded[len(tokens) : len(tokens) + drafts], next(lengths)
        return [(token + (i == right)) % VOCAB for i, token in enumerate(truth)]

    return Drafts(propose)


class SumInThrees:
    """Allows only tokens that leave the reply's sum, modulo 3, equal to its length."""

    def __init__(self):
        self.reply = []

    @staticmethod
    def allowed(reply):
        return (np.arange(VOCAB) + sum(reply) - len(reply) - 1) % 3 == 0

    def fill_masks(self, drafts, masks):
        for row in range(len(drafts) + 1):
            allowed = self.allowed([*self.reply, *drafts[:row]])
            masks[row] &= np.packbits(allowed, bitorder="little").view(np.int32)
            if row < len(drafts) and not allowed[drafts[row]]:
                return row
        return len(drafts)

    def advance(self, tokens):
        self.reply += tokens
