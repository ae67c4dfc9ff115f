"""Our rule checkers against lm-eval's IFEval checkers, on real replies.

python -m benchmarks.ifeval_checkers input_data.jsonl responses.jsonl [--show]

Every instruction of a shared type is checked on its own reply and on the next two, which were not written for it and
so mostly fail. A difference counts as explained only if removing its stated cause from the reply removes it.
"""

import argparse
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gmsa_jax.rules import get_rule_types
from gmsa_jax.rules.checks import Check

Predicate = Callable[[str], bool]


def build_builtin_check(name: str, value: object = "") -> Predicate:
    return lambda reply: get_rule_types()[name].check(reply, str(value))


def build_count_check(relation: str, number: int, **check: str) -> Predicate:
    bound = {"at_least": number} if relation == "at least" else {"at_most": number - 1}
    return lambda reply: Check.parse(check | bound).passes(reply, "")


def build_all_check(name: str, values: list[str]) -> Predicate:
    return lambda reply: all(build_builtin_check(name, value)(reply) for value in values)


CHECK_BUILDERS: dict[str, Callable[..., Predicate]] = {
    "keywords:existence": lambda keywords: build_all_check("keyword", keywords),
    "keywords:forbidden_words": lambda forbidden_words: build_all_check("banned_word", forbidden_words),
    "keywords:frequency": lambda relation, keyword, frequency: build_count_check(
        relation, frequency, count="matches", matches=rf"\b{re.escape(keyword.strip())}\b", add=keyword
    ),
    "length_constraints:number_words": lambda relation, num_words: build_count_check(
        relation, num_words, count="words"
    ),
    "length_constraints:number_sentences": lambda relation, num_sentences: build_count_check(
        relation, num_sentences, count="sentences"
    ),
    "change_case:capital_word_frequency": lambda capital_relation, capital_frequency: build_count_check(
        capital_relation, capital_frequency, count="capital_words"
    ),
    "change_case:english_capital": lambda: build_builtin_check("uppercase"),
    "change_case:english_lowercase": lambda: build_builtin_check("lowercase"),
    "detectable_content:number_placeholders": lambda num_placeholders: build_builtin_check(
        "placeholders", num_placeholders
    ),
    "detectable_format:json_format": lambda: build_builtin_check("json"),
    "detectable_format:multiple_sections": lambda section_spliter, num_sections: build_count_check(
        "at least", num_sections, count="matches", matches=rf"\b{section_spliter.strip()}\s+\d", add=section_spliter
    ),
    "detectable_format:number_bullet_lists": lambda num_bullets: build_builtin_check("bullets", num_bullets),
    "detectable_format:number_highlighted_sections": lambda num_highlights: build_builtin_check(
        "highlights", num_highlights
    ),
    "detectable_format:title": lambda: build_builtin_check("title"),
    "punctuation:no_comma": lambda: build_builtin_check("no_commas"),
    "startend:end_checker": lambda end_phrase: build_builtin_check("closing_phrase", end_phrase.strip()),
    "startend:quotation": lambda: build_builtin_check("quoted"),
}


def separate_keywords(reply: str, options: dict[str, Any]) -> str:
    keywords = options.get("keywords") or [options["keyword"]]
    return re.sub("|".join(map(re.escape, keywords)), r" \g<0> ", reply, flags=re.I)


ENGLISH = " and here is a long sentence which shows that the whole of this text is written in the english language" * 20
INSIDE, LANGUAGE = "IFEval matches inside longer words", "IFEval also guesses the language"
CAUSES: dict[str, dict[str, Callable[[str, dict[str, Any]], str]]] = {
    "keywords:existence": {INSIDE: separate_keywords},
    "keywords:frequency": {INSIDE: separate_keywords},
    "length_constraints:number_words": {
        "IFEval splits at hyphens and apostrophes": lambda reply, _: re.sub("['’-]", " ", reply)
    },
    "length_constraints:number_sentences": {
        "IFEval counts a list's number or P.S. as a sentence": lambda reply, _: re.sub(r"(?m)^(\d+|P\.S)\.", "", reply)
    },
    "change_case:capital_word_frequency": {
        'IFEval counts "I" and "A"': lambda reply, _: re.sub(r"\b[A-Z]\b", lambda match: match[0].lower(), reply)
    },
    "startend:quotation": {
        "IFEval accepts several separate quotations": lambda reply, _: '"' + reply.strip()[1:-1].replace('"', "") + '"'
    },
    "change_case:english_capital": {LANGUAGE: lambda reply, _: reply + ENGLISH.upper()},
    "change_case:english_lowercase": {LANGUAGE: lambda reply, _: reply + ENGLISH},
    "detectable_format:number_bullet_lists": {
        "IFEval takes *emphasis* at a line's start for a bullet": lambda reply, _: re.sub(r"(?m)^\*(?=\w)", "", reply)
    },
}


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("replies", type=Path)
    parser.add_argument("--show", action="store_true", help="print each unexplained difference")
    arguments = parser.parse_args()
    from langdetect import DetectorFactory
    from lm_eval.tasks.ifeval.instructions_registry import INSTRUCTION_DICT

    DetectorFactory.seed = 0
    replies = {row["prompt"]: row["response"] for row in read_rows(arguments.replies)}
    rows = [row for row in read_rows(arguments.prompts) if row["prompt"] in replies]
    outcome_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for i, row in enumerate(rows):
        for name, options in zip(row["instruction_id_list"], row["kwargs"], strict=True):
            if name not in CHECK_BUILDERS:
                continue
            options = {key: value for key, value in options.items() if value is not None}
            check, reference = CHECK_BUILDERS[name](**options), INSTRUCTION_DICT[name](name)
            reference.build_description(**options)
            for reply in (replies[rows[(i + step) % len(rows)]["prompt"]] for step in range(3)):
                outcome = "both pass" if check(reply) else "both fail"
                if check(reply) != reference.check_following(reply):
                    changed = {cause: undo(reply, options) for cause, undo in CAUSES.get(name, {}).items()}
                    causes = (
                        cause for cause, text in changed.items() if check(text) == reference.check_following(text)
                    )
                    outcome = next(causes, "UNEXPLAINED")
                if outcome == "UNEXPLAINED" and arguments.show:
                    print(f"--- {name} {options}, ours {check(reply)}\n{reply!r}")
                outcome_counts[name][outcome] += 1
    for name, counts in outcome_counts.items():
        print(f"{name}: {dict(counts.most_common())}")
    total = sum(outcome_counts.values(), Counter[str]())
    print(f"{total['both pass'] + total['both fail']} of {total.total()} agree; {total['UNEXPLAINED']} unexplained.")


if __name__ == "__main__":
    main()
