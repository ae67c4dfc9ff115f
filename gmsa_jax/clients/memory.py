"""Brain's view of a conversation: the operator's rules, the turns, and retrieval from the older turns."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gmsa_jax.chat import Role, parse_messages
from gmsa_jax.clients.base import Chat
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.rules import Rule, RuleType, read_prompt
from gmsa_jax.rules.prompts import strip_list_marker
from gmsa_jax.rules.text import split_sentences, split_words

type Turn = list[Mapping[str, Any]]
"""A user's messages, and the replies and tool results that follow them."""

_DIRECTIVE = re.compile(r"\b(always|never|must|should|do not|don['’]t|avoid|only|(each|every) (answer|reply))\b", re.I)
_STANDING_REQUEST = re.compile(r"\b(from now on|(each|every|your) (answer|reply|replies|answers))\b", re.I)
_STOP_WORDS = frozenset(
    """a an and are as at be by can did do does for from how i in is it me my of on or that the this to was what when
    where which who why with you your""".split()  # noqa: SIM905
)
_BM25_K1, _BM25_B = 1.2, 0.75


class OperatorRule(NamedTuple):
    """A rule's text, and its checker if it is worded as a known rule type."""

    text: str
    checker: Rule | None


class Memory(NamedTuple):
    """A parsed conversation. It is rebuilt at every turn, so no state persists between calls."""

    preamble: list[str]
    """The operator's text that is not a rule."""
    rules: list[OperatorRule]
    turns: list[Turn]
    """Everything that the operator did not write. The last turn is the one to answer."""

    @property
    def request(self) -> str:
        """The last user message of the turn to answer."""
        return ["", *get_texts(self.turns[-1:], "user")][-1]

    def build_system_messages(self, rules: Iterable[OperatorRule]) -> list[Mapping[str, Any]]:
        """Return the operator's prompt with only `rules`, or no message if that is empty."""
        text = "\n".join([*self.preamble, *(f"- {rule.text}" for rule in rules)])
        return [{"role": "system", "content": text}] if text else []


def build_memory(chat: Chat, rule_types: Iterable[RuleType]) -> Memory:
    """Parse `chat`. Only a message whose role is system can add a rule, whatever any other message says."""
    memory, previous_role = Memory([], [], []), None
    for message in parse_messages(chat):
        if message.role == Role.SYSTEM:
            for part in read_prompt(message.content, rule_types):
                if isinstance(part, Rule):
                    memory.rules.append(OperatorRule(part.text, part))
                elif _DIRECTIVE.search(part):
                    memory.rules.append(OperatorRule(strip_list_marker(part), None))
                else:
                    memory.preamble.append(part)
            continue
        if not memory.turns or (message.role == Role.USER and previous_role != Role.USER):
            memory.turns.append([])
        memory.turns[-1].append(message.to_dict())
        previous_role = message.role
    if not memory.turns:
        raise GmsaError("The conversation has no message to answer.")
    return memory._replace(rules=list({rule.text: rule for rule in memory.rules}.values()))


def select_system_messages(chat: Chat) -> Turn:
    return [raw for raw, message in zip(chat, parse_messages(chat), strict=True) if message.role == Role.SYSTEM]


def flatten_turns(turns: Iterable[Turn]) -> Turn:
    return [message for turn in turns for message in turn]


def get_texts(turns: Iterable[Turn], *roles: str) -> list[str]:
    return [message["content"] for message in flatten_turns(turns) if message["role"] in roles]


def extract_terms(text: str) -> list[str]:
    return [word.removesuffix("s") for word in split_words(text.lower()) if word not in _STOP_WORDS]


def retrieve_facts(turns: Sequence[Turn], query: str, count: int) -> list[str]:
    """Return up to `count` sentences that match `query` by BM25, and as many of the user's latest standing requests.

    They are in chronological order, so that a correction follows what it corrects. The model's own replies are
    excluded, because retrieval would repeat its errors.
    """
    statements = [s for text in get_texts(turns, "user", "tool") for s in split_sentences(text) if not s.endswith("?")]
    facts = list(dict.fromkeys(reversed(statements)))  # Newest first, which also breaks ties.
    documents, query_terms = [Counter(extract_terms(fact)) for fact in facts], set(extract_terms(query))
    frequencies = Counter(term for document in documents for term in document)
    idf = {t: math.log(1 + (len(facts) - frequencies[t] + 0.5) / (frequencies[t] + 0.5)) for t in sorted(query_terms)}
    mean_length = sum(document.total() for document in documents) / max(len(documents), 1)

    def compute_score(document: Counter[str]) -> float:
        saturation = _BM25_K1 * (1 - _BM25_B + _BM25_B * document.total() / mean_length)
        return sum(weight * document[term] / (document[term] + saturation) for term, weight in idf.items())

    matches = [index for index, document in enumerate(documents) if query_terms & document.keys()]
    matches.sort(key=lambda index: -compute_score(documents[index]))
    requests = {s for text in get_texts(turns, "user") for s in split_sentences(text) if _STANDING_REQUEST.search(s)}
    standing = [index for index, fact in enumerate(facts) if fact in requests]
    return [facts[index] for index in sorted({*matches[:count], *standing[:count]}, reverse=True)]
