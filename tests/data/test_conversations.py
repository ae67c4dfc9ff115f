import hashlib
import json
import random

import pytest

from gmsa_jax.data import synthetic
from gmsa_jax.data.conversations import Conversation, Question, format_system_prompt, user_message
from gmsa_jax.evals.persistence import Persistence
from gmsa_jax.rules import sample_rules, select_rule_types


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("inline", "Hi. A. B."),
        ("lines", "Hi.\nA.\nB."),
        ("bullets", "Hi.\n- A.\n- B."),
        ("numbered", "Hi.\n1. A.\n2. B."),
        ("tagged", "Hi.\n<rules>\nA.\nB.\n</rules>"),
        ("yaml", "Hi.\n<constraints>\n  - id: 1\n    rule: A.\n  - id: 2\n    rule: B.\n</constraints>"),
    ],
)
def test_system_prompt_layouts(layout, expected):
    assert format_system_prompt("Hi.", ["A.", "B."], layout) == expected


def test_a_branch_selects_turns_and_system_prompt_without_modifying_the_conversation():
    conversation = Conversation("Rules.")
    conversation.add_turn("Look it up.", "Done.", tool_result="{}")
    conversation.add_memory("A fact.")
    branch = conversation.branch(user_message("Next?"), system="", depth=1)
    assert [message["role"] for message in branch] == ["user", "tool", "assistant", "user"]
    assert [message["content"] for message in conversation.branch()] == [
        "Rules.",
        "Look it up.",
        "{}",
        "Done.",
        "A fact.",
    ]


@pytest.mark.parametrize("seed", range(10))
def test_scripted_history_keeps_or_breaks_every_rule(seed):
    question = Question("Which insect makes honey?", "Bees make honey.")
    types = select_rule_types(["keyword", "hashtag", "banned_word", "closing_phrase"])
    rules = sample_rules(random.Random(seed), types, 3, "test", [question.answer])
    for history, expected in (("compliant", True), ("noncompliant", False)):
        conversation = Conversation(rules=rules, history=history)
        conversation.add_question(question)
        assert {rule.kept_by(conversation.branch()[-1]["content"]) for rule in rules} == {expected}


@pytest.mark.parametrize(
    ("generate", "expected"),
    [
        (
            lambda: [synthetic.generate_conversation(0, i, "hardened", "markers", 0.5) for i in range(100)],
            "7816b2aab01c577b",
        ),
        (
            lambda: [synthetic.generate_conversation(0, i, "hardened", "varied", 0.5) for i in range(100)],
            "e59230bd0038d9b5",
        ),
        (lambda: [synthetic.generate_preference_pair(0, i) for i in range(20)], "354101f7b6f84e4a"),
        (lambda: synthetic.generate_ordinary_conversations(0, "train"), "dc636d34592e902e"),
        (lambda: Persistence().describe_items(), "c0a387b8cd5c0bec"),
    ],
)
def test_seeded_data_matches_the_hashes_of_stored_runs(generate, expected):
    """A run resumes only if its data has the hash in its manifest. These values are from a format 2 release."""
    assert hashlib.sha256(json.dumps(generate()).encode()).hexdigest()[:16] == expected
