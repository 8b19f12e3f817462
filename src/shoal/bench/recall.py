"""What approximate attention costs: facts lost, and divergence from exact attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.bench.forcing import distributions, likeliest
from shoal.bench.haystacks import Haystacks, Passage, Quiz
from shoal.bench.timing import forget_prefixes
from shoal.engine.engine import Engine


class Exam(NamedTuple):
    """The prompts of one length."""

    length: int
    quizzes: list[Quiz]
    passages: list[Passage]


class Answers(NamedTuple):
    found: list[bool]  # for each fact of each quiz
    logprobs: list[Tensor]  # for each passage: [tokens, vocab]


def set_exam(
    haystacks: Haystacks, length: int, kinds: Sequence[str], depths: Sequence[float], *,
    trials: int, passages: int,
) -> Exam:  # fmt: skip
    quizzes = [
        quiz
        for kind in kinds
        for seed in range(trials)
        for quiz in haystacks.quizzes(kind, length, depths, seed)
    ]
    return Exam(length, quizzes, [haystacks.passage(length, seed) for seed in range(passages)])


def sit(engine: Engine, exam: Exam, done: Callable[[int, int], None] = lambda *_: None) -> Answers:
    """A fact is found if each token of its code is the likeliest, given the reply before it."""
    answers, total = Answers([], []), len(exam.quizzes) + len(exam.passages)
    for count, quiz in enumerate(exam.quizzes):
        done(count, total)
        forget_prefixes(engine)  # two haystacks may start alike, and each is to be read cold
        for _, reply, digits in quiz.questions:
            chosen = likeliest(engine, quiz.prompt, reply)
            answers.found.append(bool(digits) and all(chosen[i] == reply[i] for i in digits))
    for count, passage in enumerate(exam.passages, len(exam.quizzes)):
        done(count, total)
        answers.logprobs.append(distributions(engine, *passage))
    done(total, total)
    return answers


def mark(exam: Exam, answers: Answers, exact: Answers) -> dict[str, Any]:
    """KL is of exact attention's distribution from this one, KL(exact || this), in nats."""
    asked = [(quiz.kind, each.fact) for quiz in exam.quizzes for each in quiz.questions]
    facts = [
        {"kind": kind, "depth": fact.depth, "found": found, "exact_found": exact_found}
        for (kind, fact), found, exact_found in zip(asked, answers.found, exact.found, strict=True)
    ]
    pairs = list(zip(exact.logprobs, answers.logprobs, strict=True))
    passages = [
        {
            "positions": len(p),
            "kl": torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(1).mean().item(),
            "top1": (p.argmax(1) == q.argmax(1)).float().mean().item(),
        }
        for p, q in pairs
    ]
    row = {"length": exam.length, "facts": facts, "passages": passages}
    return {"length": exam.length, **totals([row]), **row}


def totals(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Over the facts and passages of some marked lengths. `kept` are found by both attentions."""
    facts = [fact for row in rows for fact in row["facts"]]
    passages = [passage for row in rows for passage in row["passages"]]
    exact_found = sum(fact["exact_found"] for fact in facts)
    kept = sum(fact["found"] and fact["exact_found"] for fact in facts)
    return {
        "asked": len(facts),
        "found": sum(fact["found"] for fact in facts),
        "exact_found": exact_found,
        "kept": kept,
        "kept_share": kept / exact_found if exact_found else None,
        **{
            name: sum(passage[name] for passage in passages) / len(passages) if passages else None
            for name in ("kl", "top1")
        },
    }
