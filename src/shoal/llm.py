"""The Python interface to a model: `LLM`, and `AsyncLLM` for asyncio."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from shoal.api import arguments
from shoal.api.arguments import Conversation, Params, Prompt, ResponseFormat, ToolChoice, Tools
from shoal.api.calls import Replies, Scores
from shoal.api.streams import AsyncStream, Stream
from shoal.chat.answer import Answer
from shoal.chat.job import Job
from shoal.chat.preparer import Preparer
from shoal.client import EngineClient, on_thread
from shoal.config import DEFAULT_MODEL, SamplingParams, Settings, SettingsKeywords
from shoal.core import Request, TokenLogprobs
from shoal.distributed.torchrun import follow_unless_first
from shoal.generation import Output
from shoal.progress import Progress, silent
from shoal.text.piece import Piece
from shoal.text.template import ChatTemplate
from shoal.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from shoal.engine.engine import Engine


class LLM:
    """A loaded model. Its keywords are the fields of `Settings`, and threads may share it.

    `progress` is told how downloading, loading, long prefills and batches are going.
    """

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        progress: Progress | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> None:
        self.settings = Settings(model, **settings)
        follow_unless_first(self.settings.gpus)
        template = self.settings.read_chat_template()

        from shoal.distributed.fitting import prepare_start  # PyTorch takes seconds to import
        from shoal.distributed.layers.startup import start_pipeline
        from shoal.distributed.leader import start_ranks
        from shoal.engine.startup import start_engine

        self.checkpoint, settled = prepare_start(self.settings, progress or silent)
        text = self.checkpoint.text
        self.tokenizer = Tokenizer(replace(text, chat_template=template or text.chat_template))
        self.template = ChatTemplate(self.tokenizer, self.checkpoint.spec.architecture)
        start_split = start_pipeline if settled.split == "layers" else start_ranks
        start = start_split if settled.gpus > 1 else start_engine
        engine = start(self.checkpoint, settled, progress or silent)
        self.client = EngineClient(engine)
        self._preparer = Preparer(self.tokenizer, self.template, engine.vocab, engine.context)
        self._progress = progress

    @property
    def engine(self) -> Engine:
        return self.client.engine

    @overload
    def generate(self, prompt: Prompt, params: Params = None) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], params: Params = None) -> list[Output]: ...
    def generate(self, prompt: Any, params: Params = None) -> Output | list[Output]:
        """Continue text or token ids, with no chat template.

        A list of prompts is decoded together and gives a list; `params` may then be a list too.
        """
        prompts, several = arguments.split_prompts(prompt)
        replies = self._completions(prompts, params)
        replies.run()
        return _outputs(replies, several)

    @overload
    def chat(
        self, messages: Conversation, params: Params = None, *, tools: Tools = None,
        tool_choice: ToolChoice = None, response_format: ResponseFormat = None,
        thinking_budget: int | None = None, **variables: Any,
    ) -> Output: ...  # fmt: skip
    @overload
    def chat(
        self, messages: Sequence[Conversation], params: Params = None, *, tools: Tools = None,
        tool_choice: ToolChoice = None, response_format: ResponseFormat = None,
        thinking_budget: int | None = None, **variables: Any,
    ) -> list[Output]: ...  # fmt: skip
    def chat(
        self, messages: Any, params: Params = None, *, tools: Tools = None,
        tool_choice: ToolChoice = None, response_format: ResponseFormat = None,
        thinking_budget: int | None = None, **variables: Any,
    ) -> Output | list[Output]:  # fmt: skip
        """Answer a conversation, or each of a list of them.

        The named keywords mean what they do in Chat Completions, as do `parallel_tool_calls`,
        `continue_final_message` and `structured_outputs`. `response_format` may also be a pydantic
        model. Any other keyword, such as `enable_thinking`, is a variable for the chat template.
        """
        conversations, several = arguments.split_conversations(messages)
        options = tools, tool_choice, response_format, thinking_budget, variables
        replies = self._chats(conversations, params, options)
        replies.run()
        return _outputs(replies, several)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Stream[str]:
        """The text of `generate`, as it is written."""
        return Stream(self._completions([prompt], params), lambda piece: piece.text)

    def stream_chat(
        self, messages: Conversation, params: SamplingParams | None = None, *, tools: Tools = None,
        tool_choice: ToolChoice = None, response_format: ResponseFormat = None,
        thinking_budget: int | None = None, **variables: Any,
    ) -> Stream[Piece]:  # fmt: skip
        """The reply of `chat` as it is written, in pieces of reasoning and of content."""
        options = tools, tool_choice, response_format, thinking_budget, variables
        return Stream(self._chats([messages], params, options), lambda piece: piece)

    @overload
    def score(self, token_ids: Prompt) -> list[float]: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, token_ids: Sequence[Prompt]) -> list[list[float]]: ...
    @overload
    def score(self, token_ids: Prompt, *, logprobs: int) -> list[TokenLogprobs]: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, token_ids: Sequence[Prompt], *, logprobs: int) -> list[list[TokenLogprobs]]: ...
    def score(self, token_ids: Any, *, logprobs: int | None = None) -> list[Any]:
        """The log-probability of each token after the first, in a text or in each of a list.

        Text is encoded as a prompt. With `logprobs`, each entry has that many alternatives too.
        """
        prompts, several = arguments.split_prompts(token_ids)
        scores = self._scores(prompts, logprobs)
        scores.run()
        return _score_lists(scores, several, plain=logprobs is None)

    def close(self) -> None:
        """End every request, and give back the model's memory."""
        self.client.close()
        self._preparer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _completions(
        self, prompts: Sequence[Any], params: Params, cancel: threading.Event | None = None
    ) -> Replies:
        def prepare(pair: tuple[Any, Any]) -> Answer:
            job = Job(prompt=arguments.read_prompt(pair[0]), params=arguments.read_params(pair[1]))
            return self._answer(job, None, cancel)

        answers = arguments.map_naming_errors(prepare, arguments.pair_with_params(prompts, params))
        return Replies(self.client, answers, self._progress)

    def _chats(
        self, conversations: Sequence[Any], params: Params, options: _ChatOptions,
        cancel: threading.Event | None = None,
    ) -> Replies:  # fmt: skip
        common = arguments.chat_job(*options)
        tools, tool_choice, *_ = options

        def prepare(pair: tuple[Any, Any]) -> Answer:
            job = replace(common, messages=pair[0] or [], params=arguments.read_params(pair[1]))
            prompt = None
            if tool_choice is None:  # tool results then stay in the order that they were given in
                prompt = self.template.encode(
                    pair[0], tools, job.variables, continue_last=job.continue_last
                )
            return self._answer(job, prompt, cancel)

        pairs = arguments.pair_with_params(conversations, params)
        return Replies(self.client, arguments.map_naming_errors(prepare, pairs), self._progress)

    def _answer(
        self, job: Job, prompt: Sequence[int] | None, cancel: threading.Event | None
    ) -> Answer:
        self.client.check_running()
        answer = self._preparer.prepare(job, prompt, cancel)
        self.engine.check(answer.request)
        return answer

    def _scores(
        self, prompts: Sequence[Any], alternatives: int | None,
        cancel: threading.Event | None = None,
    ) -> Scores:  # fmt: skip
        def prepare(prompt: Any) -> Request:
            job = Job(prompt=arguments.read_prompt(prompt), params=SamplingParams())
            request = Request.scoring(self._preparer.encode(job, cancel), alternatives or 0)
            self.engine.check(request)
            return request

        return Scores(self.client, arguments.map_naming_errors(prepare, prompts), self._progress)


class AsyncLLM:
    """`LLM`'s methods as coroutines and async iterators. Cancelling a task cancels its requests.

    Making one blocks while the model loads; `await AsyncLLM.open(...)` loads it on a thread.
    """

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        progress: Progress | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> None:
        self.llm = LLM(model, progress=progress, **settings)  # blocking calls may share it
        self.settings, self.tokenizer = self.llm.settings, self.llm.tokenizer

    @classmethod
    async def open(
        cls,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        progress: Progress | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> Self:
        return await asyncio.to_thread(partial(cls, model, progress=progress, **settings))

    @overload
    async def generate(self, prompt: Prompt, params: Params = None) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    async def generate(self, prompt: Sequence[Prompt], params: Params = None) -> list[Output]: ...
    async def generate(self, prompt: Any, params: Params = None) -> Output | list[Output]:
        """As `LLM.generate`."""
        prompts, several = arguments.split_prompts(prompt)
        replies = await on_thread(self.llm._completions, prompts, params)
        await replies.run_async()
        return _outputs(replies, several)

    @overload
    async def chat(
        self, messages: Conversation, params: Params = None, *, tools: Tools = None,
        tool_choice: ToolChoice = None, response_format: ResponseFormat = None,
        thinking_budget: int | None = None, **variables: Any,
    ) -> Output: ...  # fmt: skip
    @overload
    async def chat(
        self, messages: Sequence[Conversation], params: Params = None, *, tools: Tools = None,
        tool_choice: ToolChoice = None, response_format: ResponseFormat = None,
        thinking_budget: int | None = None, **variables: Any,
    ) -> list[Output]: ...  # fmt: skip
    async def chat(
        self, messages: Any, params: Params = None, *, tools: Tools = None,
        tool_choice: ToolChoice = None, response_format: ResponseFormat = None,
        thinking_budget: int | None = None, **variables: Any,
    ) -> Output | list[Output]:  # fmt: skip
        """As `LLM.chat`."""
        conversations, several = arguments.split_conversations(messages)
        options = tools, tool_choice, response_format, thinking_budget, variables
        replies = await on_thread(self.llm._chats, conversations, params, options)
        await replies.run_async()
        return _outputs(replies, several)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncStream[str]:
        """As `LLM.stream`."""
        prepare = partial(on_thread, self.llm._completions, [prompt], params)
        return AsyncStream(prepare, lambda piece: piece.text)

    def stream_chat(
        self, messages: Conversation, params: SamplingParams | None = None, *, tools: Tools = None,
        tool_choice: ToolChoice = None, response_format: ResponseFormat = None,
        thinking_budget: int | None = None, **variables: Any,
    ) -> AsyncStream[Piece]:  # fmt: skip
        """As `LLM.stream_chat`."""
        options = tools, tool_choice, response_format, thinking_budget, variables
        prepare = partial(on_thread, self.llm._chats, [messages], params, options)
        return AsyncStream(prepare, lambda piece: piece)

    @overload
    async def score(self, token_ids: Prompt) -> list[float]: ...  # type: ignore[overload-overlap]
    @overload
    async def score(self, token_ids: Sequence[Prompt]) -> list[list[float]]: ...
    @overload
    async def score(self, token_ids: Prompt, *, logprobs: int) -> list[TokenLogprobs]: ...  # type: ignore[overload-overlap]
    @overload
    async def score(
        self, token_ids: Sequence[Prompt], *, logprobs: int
    ) -> list[list[TokenLogprobs]]: ...
    async def score(self, token_ids: Any, *, logprobs: int | None = None) -> list[Any]:
        """As `LLM.score`."""
        prompts, several = arguments.split_prompts(token_ids)
        scores = await on_thread(self.llm._scores, prompts, logprobs)
        await scores.run_async()
        return _score_lists(scores, several, plain=logprobs is None)

    async def close(self) -> None:
        """As `LLM.close`."""
        await asyncio.to_thread(self.llm.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


_ChatOptions = tuple[Tools, ToolChoice, ResponseFormat, int | None, dict[str, Any]]


def _outputs(replies: Replies, several: bool) -> Output | list[Output]:
    outputs = [answer.output for answer in replies.answers]
    return outputs if several else outputs[0]


def _score_lists(scores: Scores, several: bool, plain: bool) -> list[Any]:
    lists = [[entry.logprob if plain else entry for entry in own] for own in scores.logprobs]
    return lists if several else lists[0]
