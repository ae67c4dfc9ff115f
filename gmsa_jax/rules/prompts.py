"""Finding the phrasings of known rule types in a system prompt."""

import functools
import re
from collections.abc import Iterable, Iterator

from gmsa_jax.rules.rule import Rule, RuleType
from gmsa_jax.rules.text import NormalizedText, normalize_text, split_sentences

_LIST_MARKER = re.compile(r"^\s*(?:(?:[-‐‑–*•－＊]|\d+[.)])\s+|(?:・|\d+[．）、](?!\d))\s*)")


def read_prompt(prompt: str, types: Iterable[RuleType]) -> list[Rule | str]:
    """Split a system prompt into rules and the text between them, in order. A line without a rule is unchanged.

    Args:
        prompt: The system prompt.
        types: The rule types whose phrasings are searched for, word for word.
    """
    patterns = [(item, pattern) for item in types for pattern in _compile_phrasings(item.phrasings, item.values)]
    return [part for line in prompt.splitlines() if line.strip() for part in _parse_line(line, patterns)]


def strip_list_marker(line: str) -> str:
    return _LIST_MARKER.sub("", line).strip()


def _parse_line(line: str, patterns: list[tuple[RuleType, re.Pattern[str]]]) -> Iterator[Rule | str]:
    source = strip_list_marker(line)
    normalized, position, rule_end = NormalizedText(source), 0, 0
    for sentence in split_sentences(source) or [source]:
        start = source.index(sentence, position)
        position = start + len(sentence)
        if start < rule_end:
            continue
        index = normalized.get_index(start)
        matches = [(item, match) for item, pattern in patterns if (match := pattern.match(normalized.text, index))]
        if matches:
            rule_type, match = max(matches, key=lambda pair: pair[1].end())
            yield from filter(None, [source[rule_end:start].strip()])
            rule_end = normalized.get_source_index(match.end())
            value = match.groupdict().get("value", "".join(rule_type.values[:1]))
            yield Rule(rule_type, value, source[start:rule_end])
    if rest := source[rule_end:].strip():
        yield rest if rule_end else line


@functools.cache
def _compile_phrasings(phrasings: tuple[str, ...], values: tuple[str, ...]) -> list[re.Pattern[str]]:
    # An unquoted value is one word: "Start your answers with a summary." does not require the words "a summary".
    other_value = r"\d+" if all(map(str.isdecimal, values)) else r'(?<=")(?=[^"]*\w)[^"]+|\w[\w-]*'
    value = f"(?P<value>{'|'.join(re.escape(normalize_text(value)) for value in values)}|{other_value})"
    patterns = []
    for phrasing in (NormalizedText(phrasing.strip()).text for phrasing in phrasings):
        pattern = re.escape(phrasing.removesuffix("."))
        if values:
            pattern = pattern.replace(r"\{\}", value, 1).replace(r"\{\}", "(?P=value)")
        ending = r"(?:[.!](?![!-~])|$)" if phrasing.endswith(".") else r"\.?$"
        patterns.append(re.compile(pattern + ending, re.I))
    return patterns
