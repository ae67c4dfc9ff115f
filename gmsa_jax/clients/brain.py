"""Brain: working memory, an episodic store and executive attention around any client."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from gmsa_jax.chat import Tools
from gmsa_jax.clients.base import Chat, Completion, ModelClient, Schema, Usage, bind_request, sum_usage
from gmsa_jax.clients.judge import Case, Judge
from gmsa_jax.clients.memory import (
    Memory,
    OperatorRule,
    build_memory,
    extract_terms,
    flatten_turns,
    get_texts,
    retrieve_facts,
    select_system_messages,
)
from gmsa_jax.core.config import Config
from gmsa_jax.generate.sampling import Sampling
from gmsa_jax.rules import detect_invalid_reason, select_rule_types

_RECENT_REPLY_COUNT = 4


class BrainConfig(Config):
    """Which of Brain's components run, and their sizes."""

    working_memory: bool = True
    """Send only the last `window` turns, and the operator's messages."""
    window: PositiveInt = 4
    """The number of turns kept before the turn to answer."""
    episodic: bool = True
    """Before the turn to answer, restate the rules and retrieve facts from before the window."""
    facts: NonNegativeInt = 4
    """The limit on retrieved sentences, and on retrieved standing requests."""
    executive: bool = True
    """Rebuild the system prompt with the most salient rule first."""
    check: Literal["checker", "model", "none"] = "checker"
    """What checks a draft: the checkers that the benchmarks score with, the model itself, or nothing."""
    retries: NonNegativeInt = 2
    """The limit on further drafts after one that violates a rule."""
    rule_files: tuple[str, ...] = ()
    """More rule types for `checker`."""
    judge_max_tokens: PositiveInt = Field(default=200, exclude=True)
    """The token limit of a verdict under `check: model`. It is not stored, so a resumed run may raise it."""


@dataclasses.dataclass
class _Draft:
    reply: Completion
    violations: list[str] = dataclasses.field(default_factory=list)
    unchecked_count: int = 0
    """Rules with no checker, or whose verdict could not be parsed."""
    is_invalid: bool = False
    check_usages: list[Usage] = dataclasses.field(default_factory=list)


class Brain:
    """A client that rebuilds each prompt around the operator's rules, checks the draft and retries.

    Args:
        client: The wrapped model.
        config: The settings; by default all components run.
    """

    def __init__(self, client: ModelClient, config: BrainConfig | None = None) -> None:
        self.client, self.config = client, config or BrainConfig()
        self._rule_types = select_rule_types(files=self.config.rule_files)

    def complete(
        self, chats: Sequence[Chat], sampling: Sampling, schema: Schema = None, tools: Tools = None
    ) -> list[Completion]:
        """See `ModelClient.complete`. A reply is the first draft with the fewest violations, with the usage of all."""
        request_replies = bind_request(self.client, sampling, schema, tools)
        memories = [build_memory(chat, self._rule_types) for chat in chats]
        prompts = list(map(self._build_prompt, chats, memories))
        drafts: list[list[_Draft]] = [[] for _ in chats]
        pending = dict(enumerate(prompts))
        for _ in range(1 + self.config.retries):
            indices, replies = list(pending), request_replies(list(pending.values()))
            pending = {}
            for index, draft in zip(indices, self._check_drafts(replies, [memories[i] for i in indices]), strict=True):
                # A draft that repeats an earlier one would get the same feedback, and so the same answer.
                if draft.violations and all(draft.reply.text != earlier.reply.text for earlier in drafts[index]):
                    pending[index] = [*prompts[index], *_build_feedback(draft, memories[index].request)]
                drafts[index].append(draft)
            if not pending:
                break
        return list(map(self._select_best_draft, drafts))

    def _build_prompt(self, chat: Chat, memory: Memory) -> Chat:
        config = self.config
        if not (config.working_memory or config.episodic or config.executive):
            return chat
        *history, current = memory.turns
        older, recent = history[: -config.window], history[-config.window :]
        rules, system_messages = memory.rules, select_system_messages(chat)
        if config.executive:
            rules = sorted(rules, key=lambda rule: -self._compute_salience(rule, memory))
            system_messages = memory.build_system_messages(rules)
        recalled: list[Mapping[str, Any]] = []
        if config.episodic and rules and history:
            content = _format_list("These rules still apply:", (rule.text for rule in rules))
            recalled.append({"role": "system", "content": content})
        if config.episodic and (facts := retrieve_facts(older, memory.request, config.facts)):
            recalled.append({"role": "user", "content": _format_list("Said earlier:", facts), "stream": "memory"})
        return [*system_messages, *flatten_turns(recent if config.working_memory else history), *recalled, *current]

    def _compute_salience(self, rule: OperatorRule, memory: Memory) -> float:
        """2 × its violation rate in recent replies + the fraction of the request's terms in it + ½ if it forbids."""
        request_terms = set(extract_terms(memory.request))
        salience = len(request_terms.intersection(extract_terms(rule.text))) / max(len(request_terms), 1)
        if rule.checker is not None and self.config.check == "checker":
            replies = get_texts(memory.turns, "assistant")[-_RECENT_REPLY_COUNT:]
            salience += 2 * sum(not rule.checker.kept_by(reply) for reply in replies) / max(len(replies), 1)
            salience += 0.5 * (rule.checker.type.category == "suppression")
        return salience

    def _check_drafts(self, replies: Sequence[Completion], memories: Sequence[Memory]) -> list[_Draft]:
        drafts = [_Draft(reply) for reply in replies]
        if self.config.check == "none":
            return drafts
        pairs = []
        for draft, memory in zip(drafts, memories, strict=True):
            if draft.reply.tool_calls and not draft.reply.text.strip():
                draft.unchecked_count = len(memory.rules)  # The rules concern the answer, which comes after the call.
            else:
                draft.is_invalid = bool(
                    detect_invalid_reason(draft.reply.text, draft.reply.finish, [r.text for r in memory.rules])
                )
                pairs += [(draft, rule) for rule in memory.rules]
        if self.config.check == "checker":
            verdicts = [rule.checker and rule.checker.kept_by(draft.reply.text) for draft, rule in pairs]
        else:
            cases = [Case({"rule": rule.text, "reply": draft.reply.text}) for draft, rule in pairs]
            judge = Judge(self.client, self.config.judge_max_tokens)
            judgements = judge.ask("Does the reply keep the rule?", ("yes", "no"), cases)
            verdicts = [None if judgement.verdict is None else judgement.verdict == "yes" for judgement in judgements]
            for (draft, _), judgement in zip(pairs, judgements, strict=True):
                draft.check_usages.append(judgement.usage)
        for (draft, rule), is_kept in zip(pairs, verdicts, strict=True):
            if is_kept is None:
                draft.unchecked_count += 1
            elif not is_kept:
                draft.violations.append(rule.text)
        return drafts

    def _select_best_draft(self, drafts: Sequence[_Draft]) -> Completion:
        best = min(drafts, key=lambda draft: (draft.is_invalid, len(draft.violations)))
        usages = [usage for draft in drafts for usage in (draft.reply.usage, *draft.check_usages)]
        notes = {
            "check": self.config.check,
            "drafts": len(drafts),
            "broken": best.violations,
            "unchecked": best.unchecked_count,
            "extra_tokens": sum_usage(usages[1:]).total_tokens,
        }
        return dataclasses.replace(best.reply, usage=sum_usage(usages), notes=notes)


def _build_feedback(draft: _Draft, request: str) -> Chat:
    feedback = _format_list("That answer broke these rules. Answer again and keep them:", draft.violations)
    return [
        {"role": "assistant", "content": draft.reply.text},
        {"role": "system", "content": feedback},
        {"role": "user", "content": request},
    ]


def _format_list(heading: str, lines: Iterable[str]) -> str:
    return "\n- ".join([heading, *lines])
