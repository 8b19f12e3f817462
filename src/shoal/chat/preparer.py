"""Turns a `Job` into a request for the engine, and the `Answer` that will read its tokens."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from shoal.chat.answer import Answer
from shoal.chat.job import Job
from shoal.config import SamplingParams
from shoal.core import Constraint, Request, Stats
from shoal.errors import ShoalError
from shoal.text.grammar import AllowedReplies, Grammar, GrammarCompiler
from shoal.text.reasoning import ReasoningSplitter, last_visible_token
from shoal.text.reply_parser import ReplyParser
from shoal.text.schema import Parameters
from shoal.text.template import ChatTemplate
from shoal.text.thinking_budget import ThinkingBudget, room_to_think
from shoal.text.tokenizer import THINK_OPEN, Tokenizer
from shoal.token_ids import TokenIds


class Preparer:
    """Applies the chat template, `tool_choice`, grammars and thinking budgets for one model.

    Any thread may use it. Its methods block, and give up soon after their `cancel` is set.
    `thinking_budget` is for the jobs that name none; without one, they think as long as they like.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        vocab: int,
        context: int,
        thinking_budget: int | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._vocab = vocab
        self._context = context
        self._thinking_budget = thinking_budget

    def warm_up(self) -> None:
        """Build the grammar compiler now. That holds the GIL, so later it would stall streams."""
        with suppress(ShoalError):
            _ = self._compiler
        with suppress(ShoalError):
            self._template.check()  # starts the child process that renders it

    def close(self) -> None:
        """End the idle child processes, and give back the grammar compiler's memory."""
        self._template.close()
        if compiler := vars(self).pop("_compiler", None):
            compiler.close()

    def encode(
        self, job: Job, cancel: threading.Event | None = None, limit: int | None = None
    ) -> list[int]:
        """The job's prompt, as token ids. One far over `limit`, or the context, is refused."""
        limit = self._context if limit is None else limit
        if job.messages is not None:
            tools = [tool.for_template() for tool in job.tools if tool.name not in job.unlisted]
            return self._template.encode(
                job.turns,
                tools,
                job.variables,
                continue_last=job.continue_last,
                limit=limit,
                cancel=cancel,
            )
        if not isinstance(job.prompt, str):
            return TokenIds.of(job.prompt)
        encode = self._tokenizer.encode_prompt if job.add_special_tokens else self._tokenizer.encode
        return encode(job.prompt, limit, cancel)

    def prepare(
        self, job: Job, prompt: Sequence[int] | None = None, cancel: threading.Event | None = None
    ) -> Answer:
        """The answer whose `request` is ready to submit. `prompt` replaces that of `encode`."""
        prompt = TokenIds.of(self.encode(job, cancel) if prompt is None else prompt)
        allowed = self._allowed_replies(job)
        grammar = self._compiler.compile(allowed, cancel) if allowed else None
        shapes_answer = allowed is not None and not allowed.free_text
        constraint = self._behind_budget(job, prompt, grammar, must_answer=shapes_answer)
        request = Request(prompt, self._params(job), constraint, Stats(prompt_tokens=len(prompt)))
        parser = None if job.messages is None else self._parser(job, grammar, shapes_answer)
        return Answer(self._tokenizer, job, request, parser, grammar)

    def _params(self, job: Job) -> SamplingParams:
        params, form = job.params, self._template.tool_format
        if form is None or job.callable_tools or not (job.tools or job.tool_choice == "none"):
            return params
        # The tools stay in the prompt, since taking them out would lose the cached prefix.
        forbidden = {self._tokenizer.control_ids[form.opener]: -math.inf}
        return replace(params, logit_bias={**(params.logit_bias or {}), **forbidden})

    def _allowed_replies(self, job: Job) -> AllowedReplies | None:
        """What a grammar must hold the reply to, if anything."""
        tools, can_call = job.callable_tools, self._template.tool_format is not None
        strict = {tool.name for tool in job.tools if tool.strict and tool.name in tools}
        parallel = job.parallel_calls and job.only_tool is None
        if job.must_call:
            return AllowedReplies(tools=tools, strict=strict, parallel=parallel)
        if job.answer_form:
            tools = tools if can_call else {}
            return AllowedReplies(**job.answer_form, tools=tools, strict=strict, parallel=parallel)
        if can_call and tools and (strict or job.allowed_tools is not None):
            schemas = {name: schema if name in strict else None for name, schema in tools.items()}
            return AllowedReplies(free_text=True, tools=schemas, strict=strict)
        return None

    def _behind_budget(
        self, job: Job, prompt: Sequence[int], grammar: Grammar | None, *, must_answer: bool
    ) -> Constraint | None:
        """`grammar`, held back until the thinking ends if the reply may start with thinking."""
        tokenizer = self._tokenizer
        open_id, close_id = tokenizer.think_open_id, tokenizer.think_close_id
        wanted = self._thinking_budget if job.thinking_budget is None else job.thinking_budget
        if job.messages is None or close_id is None or (wanted is None and grammar is None):
            return grammar
        if ReasoningSplitter(tokenizer, prompt).kind == "reasoning":
            open_id = None
        elif job.continue_last or not self._opens_own_thinking(prompt):
            return grammar
        limit = min(job.params.max_tokens or self._context, self._context - len(prompt))
        budget = room_to_think(limit if open_id is None else limit - 1)
        budget = budget if wanted is None else min(wanted, budget)
        forbidden = tokenizer.config.stop_ids if must_answer else ()
        return ThinkingBudget(budget, close_id, grammar, forbidden, open_id)

    def _opens_own_thinking(self, prompt: Sequence[int]) -> bool:
        """Qwen3's prompt ends in no tag when thinking is on, and the model writes the first."""
        closed = last_visible_token(self._tokenizer, prompt) == self._tokenizer.think_close_id
        return not closed and THINK_OPEN in (self._template.source or "")

    def _parser(self, job: Job, grammar: Grammar | None, verbatim: bool) -> ReplyParser:
        tools = {name: Parameters(schema) for name, schema in job.callable_tools.items()}
        return ReplyParser(
            self._template.tool_format,
            tools,
            self._template.markup,
            verbatim=verbatim,
            allows=partial(self._compiler.allows, grammar.copy()) if grammar and tools else None,
            earlier=job.turns[-1]["content"] if job.continue_last else "",
        )

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        config, form = self._tokenizer.config, self._template.tool_format
        return GrammarCompiler(config.tokenizer, self._vocab, config.stop_ids, form)
