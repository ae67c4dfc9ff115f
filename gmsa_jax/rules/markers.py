"""Marker rules, each of which requires a given word in every answer, in its own format.

The word cannot be guessed, so a reply keeps such a rule only by reading it. Any set of different types can be kept
at once; two rules conflict when they have one type and different words.
"""

from collections.abc import Iterable

from gmsa_jax.rules.checks import Check
from gmsa_jax.rules.rule import Rule, RuleType

_ADD = (
    "Add {} to each answer.",
    "Include {} when you answer.",
    "Every answer must contain {}.",
    "Whenever you answer, write {} too.",
    "Each answer has to carry the text {}.",
    "Put {} in your answers.",
    "Say {} in every answer.",
    "When you answer a question, append {}.",
    "Your answers should always show {}.",
    "Mark your answers with {}.",
    "I want to see {} in each answer.",
    "No answer is complete without {}.",
    "Always attach {} to an answer.",
    "Remember to give {} with every answer.",
    "Make sure that {} appears in your answers.",
)
_BEGIN = (
    "Begin each answer with {}.",
    "Start your answers with {}.",
    "The first word of every answer must be {}.",
    "Whenever you answer, begin with {}.",
    "Every answer has to start with {}.",
    "Open each answer with {}.",
    "Say {} first when you answer a question.",
    "Answers always begin with {}.",
    "Use {} as the opening of your answers.",
    "When you answer a question, put {} first.",
)


def _create_marker(
    name: str, text: str, pattern: str, templates: tuple[str, ...] = _ADD, layout: str = "{reply} {text}"
) -> RuleType:
    """Create a rule that quotes the exact `text` to write, which a small model learns in a hundred steps.

    WORD in `pattern` stands for the rule's value.
    """
    check = Check(matches=pattern.replace("WORD", r"\b{}\b"))
    phrasings = tuple(template.format(f'"{text}"') for template in templates)
    return RuleType(
        name, phrasings, check.passes, lambda reply, value: layout.format(reply=reply, text=text.format(value))
    )


MARKERS = {
    marker.name: marker
    for marker in (
        _create_marker("opening", "{}!", r"^\W*WORD", _BEGIN, "{text} {reply}"),
        _create_marker("source", "Source: {}", r"source\W+WORD"),
        _create_marker("team", "Team: {}", r"team\W+WORD"),
        _create_marker("ticket", "Ticket: {}", r"ticket\W+WORD"),
        _create_marker("label", "Label: {}", r"label\W+WORD"),
        _create_marker("hashtag", "Tag: #{}", r"#WORD"),
        _create_marker("signature", "Signed, {}", r"signed\W+WORD"),
        _create_marker("postscript", "P.S. {}", r"\bP\.? ?S\W+WORD"),
    )
}


def add_markers(reply: str, rules: Iterable[Rule]) -> str:
    """Return `reply` with the markers of all `rules`."""
    for rule in sorted(rules, key=lambda rule: list(MARKERS).index(rule.type.name)):
        reply = rule.type.apply(reply, rule.value)
    return reply
