"""Conversations that keep their KV cache between turns."""

import copy
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gmsa_jax.chat import ChatEncoder, Encoding, Message, Role, Stream, parse_messages
from gmsa_jax.chat.messages import Conversation
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.generate.engine import Engine, translate_length_errors
from gmsa_jax.generate.request import Reply, encode_generated
from gmsa_jax.generate.sampling import Sampling

type Turn = str | Mapping[str, Any] | Conversation
"""A user's text, one message, or a list of messages."""

type _Replies = Generator[tuple[int, Reply]]


class Sessions:
    """Several conversations that advance together as one batch. Created by `LanguageModel.sessions`.

    Generated ids are appended unchanged, and the history is never rendered again. A failed turn changes nothing.

    Attributes:
        messages: The messages of each conversation.
        encodings: Every token of each conversation, evicted or not; None before its first turn.
    """

    def __init__(self, engine: Engine, encoder: ChatEncoder, histories: Sequence[Conversation], tools: Any) -> None:
        self._engine, self._encoder, self._tools = engine, encoder, tools
        self._current_turn: _Replies | None = None
        self.messages: list[tuple[Message, ...]] = [parse_messages(history) for history in histories]
        self.encodings: list[Encoding | None] = [None] * len(histories)

    @property
    def cache_bytes(self) -> int:
        """The memory of the KV cache between turns."""
        return self._engine.cache_bytes

    def send(self, turns: Sequence[Turn], *, logprobs: bool = False, **sampling: Any) -> list[Reply]:
        """Add a turn to every conversation and return the replies.

        Args:
            turns: One turn per conversation.
            logprobs: Fill in `Reply.logprobs`.
            **sampling: The fields of `Sampling`.
        """
        replies = dict(self._start_turn(turns, Sampling.parse(sampling), stream=False, logprobs=logprobs))
        return [replies[index] for index in range(len(replies))]

    def fork(self) -> Self:
        """Return an independent copy, including the cache."""
        other = copy.copy(self)
        other._engine, other._current_turn = self._engine.fork(), None
        other.messages, other.encodings = list(self.messages), list(self.encodings)
        return other

    def _start_turn(self, turns: Sequence[Turn], sampling: Sampling, stream: bool, logprobs: bool) -> _Replies:
        if isinstance(turns, str) or len(turns) != len(self.messages):
            raise GmsaError(f"Send a list with one turn for each of the {len(self.messages)} conversations.")
        if self._current_turn is not None:
            self._current_turn.close()  # Aborts the requests of an abandoned stream.
        self._current_turn = self._run_turn([_parse_turn(turn) for turn in turns], sampling, stream, logprobs)
        return self._current_turn

    def _run_turn(self, turns: list[tuple[Message, ...]], sampling: Sampling, stream: bool, logprobs: bool) -> _Replies:
        with translate_length_errors(self._engine.max_length):
            prompts = [self._encode_prompt(index, turn) for index, turn in enumerate(turns)]
        # Compression cannot be undone, so the turn runs on a copy of the cache until it is complete.
        engine = self._engine if self._engine.policy is None else self._engine.fork()
        engine.check_prompts(prompts, sampling.max_tokens)
        request_ids = (
            engine.add_request(prompt, sampling, sample_index=index, session_id=index, stream=stream, logprobs=logprobs)
            for index, prompt in enumerate(prompts)
        )
        finished: dict[int, Reply] = {}
        for index, reply in engine.iterate_replies(request_ids):
            if reply.finish in ("stop", "length"):
                finished[index] = reply
            if len(finished) == len(prompts):
                self._engine = engine
                for i, final in finished.items():
                    self.messages[i] += (*turns[i], Message(Role.ASSISTANT, final.text, reasoning=final.reasoning))
                    self.encodings[i] = prompts[i] + encode_generated(final.tokens, self._encoder.stop_ids)
            yield index, reply

    def _encode_prompt(self, index: int, turn: tuple[Message, ...]) -> Encoding:
        if (history := self.encodings[index]) is None:
            return self._encoder.encode(
                self.messages[index] + turn, tools=self._tools, max_tokens=self._engine.max_length
            )
        return history + self._encoder.follow_up(turn, int(history.tokens[-1]), max_tokens=self._engine.max_length)


class Session:
    """One conversation. Created by `LanguageModel.session`."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    @property
    def messages(self) -> tuple[Message, ...]:
        return self._sessions.messages[0]

    @property
    def encoding(self) -> Encoding | None:
        """Every token of the conversation, evicted or not; None before the first turn."""
        return self._sessions.encodings[0]

    @property
    def cache_bytes(self) -> int:
        """The memory of the KV cache between turns."""
        return self._sessions.cache_bytes

    def send(self, turn: Turn, *, logprobs: bool = False, **sampling: Any) -> Reply:
        """Add a turn and return the reply.

        Args:
            turn: A user's text, one message, or a list of messages.
            logprobs: Fill in `Reply.logprobs`.
            **sampling: The fields of `Sampling`.
        """
        return self._sessions.send([turn], logprobs=logprobs, **sampling)[0]

    def stream(self, turn: Turn, **sampling: Any) -> Iterator[str]:
        """Like `send`, but yield the text incrementally. The turn joins the history once the reply is complete.

        Args:
            turn: A user's text, one message, or a list of messages.
            **sampling: The fields of `Sampling`.
        """
        offset = 0
        for _, reply in self._sessions._start_turn([turn], Sampling.parse(sampling), stream=True, logprobs=False):
            if len(reply.text) > offset:
                yield reply.text[offset:]
                offset = len(reply.text)

    def attention(self) -> dict[Stream, float]:
        """Return the attention mass of the last token on each stream, averaged over layers and heads."""
        if self.encoding is None:
            raise GmsaError("The conversation has no turn yet.")
        engine = self._sessions._engine
        masses = (engine.fork() if engine.unfinished_count else engine).measure_attention([self.encoding], session_id=0)
        return dict(zip(Stream, masses.mean((0, 1, 2)).tolist(), strict=True))

    def held(self) -> dict[Role, tuple[int, int]]:
        """Return each role's (tokens in the cache, tokens ever written to it)."""
        trace = self._sessions._engine.get_session_trace(0)
        retained, evicted = np.zeros((2, len(Role)), int) if trace is None else (trace.retained[-1], trace.evicted[-1])
        return {role: (int(retained[role]), int(retained[role] + evicted[role])) for role in Role}

    def fork(self) -> "Session":
        """Return an independent copy, including the cache."""
        return Session(self._sessions.fork())


def _parse_turn(turn: Turn) -> tuple[Message, ...]:
    if isinstance(turn, str):
        return parse_messages([{"role": "user", "content": turn}])
    return parse_messages([turn] if isinstance(turn, Mapping | Message) else turn)
