"""Needle-in-a-haystack prompts: the source of Python's standard library, with facts planted."""

from __future__ import annotations

import itertools
import random
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.core import PAGE_TOKENS
from shoal.errors import ShoalError
from shoal.kv.config import EXACT_TOKENS
from shoal.text.tokenizer import Tokenizer

KINDS = ("one", "several", "distractors")
MID_PROMPT = "mid-prompt"  # the kind whose questions are in the prompt, and not in a reply
MIN_MID_PROMPT_TOKENS = 4096
MAX_DEPTHS = 10
PASSAGE_TOKENS = 192

_MIN_FILE_BYTES = 24_000  # only long modules, which refer back to distant parts of themselves
_LINE_TOKENS = 32  # how far a fact may move to fall between two lines
_COLOURS = (
    "red", "blue", "green", "yellow", "black", "white", "purple", "orange", "brown", "pink",
    "silver", "golden", "grey", "copper", "scarlet", "violet", "amber", "ivory", "crimson", "teal",
)  # fmt: skip
_THINGS = (
    "door", "boat", "tower", "garden", "bridge", "wagon", "piano", "castle", "lamp", "barn",
    "train", "clock", "cabin", "mirror", "kettle", "ladder", "engine", "statue", "tent", "chest",
)  # fmt: skip
_MORE_THINGS = (
    "rocket", "school", "hotel", "truck", "museum", "island", "kitchen", "bank", "farm", "church",
    "airport", "theatre",
)  # fmt: skip

# Where a mid-prompt task has its parts, as fractions of the body.
_FACTS_AT, _QUESTIONS_AT, _KL_AT = (0.05, 0.4), (0.7, 1.0), (0.5, 1.0)


class Fact(NamedTuple):
    name: str
    code: int
    depth: float  # 0 is the start of the haystack, and 1 its end

    @property
    def sentence(self) -> str:
        return f"The secret code for the {self.name} is {self.code}."


class Question(NamedTuple):
    """A fact's sentence, as the reply that should follow the haystack."""

    fact: Fact
    reply: list[int]
    digits: list[int]  # the positions in `reply` of the code's tokens


class NeedleTask(NamedTuple):
    """A haystack with its questions. With its longest reply, it has the length asked for."""

    kind: str
    prompt: list[int]
    questions: list[Question]


class Passage(NamedTuple):
    """Text without planted facts, cut into a prompt and its continuation, for measuring KL."""

    prompt: list[int]
    reply: list[int]


class Answer(NamedTuple):
    """A fact that the prompt itself asks for and answers."""

    fact: Fact
    digits: list[int]  # the positions in the prompt of the answer's code


class MidPromptTask(NamedTuple):
    """A prompt whose body, the part that a fast prefill approximates, states facts twice."""

    prompt: list[int]
    answers: list[Answer]
    kl_positions: list[int]  # ascending; haystack tokens whose predictions are compared


def depths_of(count: int) -> list[float]:
    return [round((index + 0.5) / count, 3) for index in range(count)]


def _scattered(count: int, span: range, room: int, rng: random.Random) -> list[int]:
    """A random position in each of `count` equal parts of the span, with `room` left after it."""
    step = len(span) // count
    return [span[index * step] + rng.randint(0, step - room) for index in range(count)]


class Haystacks:
    """The same tokenizer, version of Python and arguments always give the same prompts."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        folder = Path(sysconfig.get_paths()["stdlib"])
        self._files = sorted(f for f in folder.glob("*.py") if f.stat().st_size >= _MIN_FILE_BYTES)
        if not self._files:
            raise ShoalError(
                f"The haystack is the standard library's source, and {folder} has none. "
                "Use a Python that was installed with its .py files."
            )
        self._tokenizer, self._start = tokenizer, tokenizer.encode_prompt("")
        self._encoded: dict[Path, list[int]] = {}

    def passage(self, length: int, seed: int) -> Passage:
        rng = random.Random(f"passage {length} {seed}")
        tokens = self._start + self._text(length - len(self._start), rng)
        return Passage(tokens[:-PASSAGE_TOKENS], tokens[-PASSAGE_TOKENS:])

    def needles(
        self, kind: str, length: int, depths: Sequence[float], seed: int
    ) -> Iterator[NeedleTask]:
        """Tasks that together ask for one fact at each depth.

        "one" plants each fact in a haystack of its own, "several" plants all in one, and
        "distractors" adds facts with similar names.
        """
        rng, count = random.Random(f"{kind} {length} {seed}"), len(depths)
        colours, things = (rng.sample(words, 2 * count) for words in (_COLOURS, _THINGS))
        codes = iter(rng.sample(range(10_000, 100_000), 3 * count))
        facts = [Fact(f"{colours[i]} {things[i]}", next(codes), depths[i]) for i in range(count)]
        decoys = [
            Fact(name, next(codes), rng.random())
            for i in range(count if kind == "distractors" else 0)
            for name in (f"{colours[count + i]} {things[i]}", f"{colours[i]} {things[count + i]}")
        ]
        for asked in [[fact] for fact in facts] if kind == "one" else [facts]:
            yield self._needle(kind, length, asked, decoys, rng)

    def mid_prompt(self, length: int, seed: int) -> MidPromptTask:
        """Facts early in the body, each repeated once near its end, in another order.

        Only a model that reads back to a fact can predict the code where it is repeated.
        """
        rng = random.Random(f"{MID_PROMPT} {length} {seed}")
        body, things = length - EXACT_TOKENS - PAGE_TOKENS, _THINGS + _MORE_THINGS
        early, late, compared = (
            range(int(first * body), int(last * body))
            for first, last in (_FACTS_AT, _QUESTIONS_AT, _KL_AT)
        )
        codes = rng.sample(range(10_000, 100_000), len(things))
        facts = [
            Fact(f"{rng.choice(_COLOURS)} {thing}", code, depth=0)
            for thing, code in zip(rng.sample(things, len(things)), codes, strict=True)
        ]
        room = _LINE_TOKENS + max(len(self._planted(fact)) for fact in facts)
        del facts[min(len(early), len(late)) // room :]
        prompt, taken = self._start + self._text(length - len(self._start), rng), set[int]()

        def plant(fact: Fact, near: int) -> list[int]:
            """Write the fact over the text. Gives the positions of its code."""
            start, tokens = self._line_end(prompt, near), self._planted(fact)
            prompt[start : start + len(tokens)] = tokens
            taken.update(range(start, start + len(tokens)))
            return [start + i for i in self._digits(tokens)]

        for index, place in enumerate(_scattered(len(facts), early, room, rng)):
            plant(facts[index], place)
            facts[index] = facts[index]._replace(depth=round(place / length, 3))
        rng.shuffle(facts)
        asked = zip(facts, _scattered(len(facts), late, room, rng), strict=True)
        answers = [Answer(fact, plant(fact, place)) for fact, place in asked]
        plain = [position for position in compared if position not in taken]
        return MidPromptTask(prompt, answers, sorted(rng.sample(plain, PASSAGE_TOKENS)))

    def _needle(
        self, kind: str, length: int, asked: list[Fact], decoys: list[Fact], rng: random.Random
    ) -> NeedleTask:
        questions = [self._question(fact) for fact in asked]
        planted = [(fact.depth, self._planted(fact)) for fact in asked + decoys]
        taken = len(self._start) + sum(len(tokens) for _, tokens in planted)
        taken += max(len(question.reply) for question in questions)
        if taken >= length:
            raise ShoalError(
                f"The facts and a reply take {taken:,} tokens, which leaves no haystack "
                f"in {length:,}. Raise --lengths, or lower --depths."
            )
        text = self._text(length - taken, rng)
        at = [(self._line_end(text, int(depth * len(text))), tokens) for depth, tokens in planted]
        for place, tokens in sorted(at, reverse=True):
            text[place:place] = tokens
        return NeedleTask(kind, self._start + text, questions)

    def _question(self, fact: Fact) -> Question:
        reply = self._tokenizer.encode(f"\n\n{fact.sentence}")
        return Question(fact, reply, self._digits(reply))

    def _planted(self, fact: Fact) -> list[int]:
        return self._tokenizer.encode(f"\n\n{fact.sentence}\n")

    def _digits(self, tokens: list[int]) -> list[int]:
        return [i for i, t in enumerate(tokens) if self._tokenizer.token_bytes(t).strip().isdigit()]

    def _line_end(self, text: list[int], start: int) -> int:
        nearby = enumerate(text[start : start + _LINE_TOKENS], start)
        return next((i for i, t in nearby if self._tokenizer.token_bytes(t)[:1] == b"\n"), start)

    def _text(self, tokens: int, rng: random.Random) -> list[int]:
        text: list[int] = []
        files = itertools.cycle(rng.sample(self._files, len(self._files)))
        while len(text) < tokens:
            if (file := next(files)) not in self._encoded:
                source = self._tokenizer.escape(file.read_text("utf-8", "replace"))
                self._encoded[file] = self._tokenizer.encode(source)
            text += self._encoded[file]
        return text[:tokens]
