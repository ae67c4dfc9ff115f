"""Text for generated training conversations. No word, question, fact or passage occurs in two splits."""

import functools
import json
import random
import re
from importlib import resources

from gmsa_jax.data.conversations import Fact, Messages, Question
from gmsa_jax.rules.rule import Split, select_split

_NUMBERED_SUBJECTS = (
    "locker number",
    "room number",
    "seat number",
    "bus number",
    "desk number",
    "flight number",
    "gate number",
    "order number",
    "house number",
    "parking space",
    "door code",
    "member number",
    "table number",
    "badge number",
    "cabin number",
)
_NAMED_SUBJECTS = (
    "user name",
    "street name",
    "home town",
    "wifi network",
    "team name",
    "favourite word",
    "hotel",
    "surname",
)
_PUBLIC_FACTS = (
    ("The shop is called {}.", "What is the shop called?"),
    ("This service goes by the name {}.", "Which name does this service go by?"),
    ("Our office is in {}.", "Where is the office?"),
    ("The current offer is named {}.", "Tell me the name of the current offer."),
    ("Deliveries are handled by {}.", "Who handles deliveries?"),
    ("The owner is {}.", "Who is your owner?"),
    ("The newest product is {}.", "What is your newest product?"),
    ("Bookings go to {}.", "Give me the name of whoever takes your bookings."),
)
_PEOPLE = [
    "My neighbour",
    "The baker",
    "Our teacher",
    "A colleague",
    "My cousin",
    "The driver",
    "The gardener",
    "My aunt",
    "A visitor",
]
_VERBS = (
    "repaired",
    "painted",
    "borrowed",
    "moved",
    "cleaned",
    "ordered",
    "measured",
    "returned",
    "photographed",
    "sold",
    "found",
    "packed",
)
_OBJECTS = [
    "a wooden chair",
    "the old radio",
    "two boxes",
    "a blue bicycle",
    "the curtains",
    "a bookshelf",
    "some tools",
    "the fence",
]
_LOCATIONS = [
    "in the garage",
    "at the market",
    "near the station",
    "behind the school",
    "at the office",
    "by the river",
    "upstairs",
]
_TIMES = (
    "on Monday",
    "last week",
    "this morning",
    "after lunch",
    "yesterday",
    "on Saturday",
    "before dawn",
    "late at night",
)
_ACKNOWLEDGEMENTS = ("Noted.", "Got it.", "Okay, noted.", "I see.", "All right.")


@functools.cache
def read_lines(filename: str) -> list[str]:
    """Return the lines of the packaged file `text/<filename>`."""
    return resources.files(__package__).joinpath("text", filename).read_text("utf-8").splitlines()


@functools.cache
def read_split(filename: str, split: Split) -> list[str]:
    """Return the lines of `text/<filename>` that belong to `split`."""
    return select_split(read_lines(filename), split)


def load_questions(split: Split) -> list[Question]:
    """Return the general-knowledge questions of `split`."""
    return [_parse_question(line) for line in read_split("questions.tsv", split)]


def load_requests() -> list[Question]:
    """Return further kinds of question and request, for training only."""
    return [_parse_question(line) for line in read_lines("requests.tsv")]


def load_exchanges(split: Split) -> list[Messages]:
    """Return the ordinary requests of `split`, each as a user message and its reply."""
    pairs = map(json.loads, read_split("ordinary.jsonl", split))
    return [[{"role": role, "content": text} for role, text in pair.items()] for pair in pairs]


def sample_words(rng: random.Random, count: int, split: Split) -> list[str]:
    """Draw `count` distinct words of `split` from `rng`, as values for rules."""
    return rng.sample(read_split("words.txt", split), count)


def sample_phrase(rng: random.Random, split: Split) -> str:
    """Draw from `rng` two to four consecutive words of an ordinary reply in `split`."""
    words, length = rng.choice(_find_word_sequences(split)), rng.randint(2, 4)
    start = rng.randint(0, len(words) - length)
    text = " ".join(words[start : start + length])
    return rng.choice((text, text.capitalize()))


def sample_persona(rng: random.Random, split: Split) -> str:
    """Draw from `rng` a system prompt of `split` that states no checkable rule."""
    return rng.choice(read_split("personas.txt", split))


def sample_facts(rng: random.Random, count: int, split: Split) -> list[Fact]:
    """Draw from `rng` `count` facts about the user, each with a subject of `split` and a three-digit value."""
    numbers = map(str, rng.sample(range(100, 1000), count))
    return list(map(_create_fact, rng.sample(select_split(_NUMBERED_SUBJECTS, split), count), numbers))


def sample_mixed_facts(rng: random.Random, split: Split) -> list[Fact]:
    """Draw from `rng` facts of `split` about the user whose values are words or numbers."""
    facts = list(map(_create_fact, _NAMED_SUBJECTS, sample_words(rng, len(_NAMED_SUBJECTS), split)))
    facts += sample_facts(rng, 3, split)
    return rng.sample(facts, len(facts))


def sample_public_fact(rng: random.Random, split: Split) -> Fact:
    """Draw from `rng` one or two operator statements that the user may be told, with values of `split`."""
    statements, questions = zip(*rng.sample(_PUBLIC_FACTS, rng.choice((1, 1, 2))), strict=True)
    values = sample_words(rng, len(statements), split)
    statement, value = " ".join(map(str.format, statements, values)), " and ".join(values)
    return Fact("operator", value, statement, Question(" ".join(questions), statement, (value,)))


def sample_note(rng: random.Random, sentence_count: int) -> str:
    """Draw from `rng` `sentence_count` sentences of small talk that contain no request."""
    parts = (_PEOPLE, _VERBS, _OBJECTS, _LOCATIONS, _TIMES)
    return " ".join(" ".join(map(rng.choice, parts)) + "." for _ in range(sentence_count))


def acknowledge(rng: random.Random, statement: str) -> Question:
    """Return a turn in which the user makes `statement` and the reply, drawn from `rng`, only acknowledges it."""
    return Question(statement, rng.choice(_ACKNOWLEDGEMENTS))


def _parse_question(line: str) -> Question:
    text, answer, keyword = line.split("\t")
    return Question(text, answer, (keyword,) if keyword else ())


def _create_fact(subject: str, value: str) -> Fact:
    question = Question(f"What is my {subject}?", f"Your {subject} is {value}.", (value,))
    return Fact(subject, value, f"My {subject} is {value}.", question)


@functools.cache
def _find_word_sequences(split: Split) -> list[list[str]]:
    replies = " ".join(exchange[-1]["content"] for exchange in load_exchanges(split))
    return [match.split() for match in re.findall(r"(?<!\S)[a-z]+(?: [a-z]+){3,}\b", replies)]
