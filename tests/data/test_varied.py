import re

import pytest

from gmsa_jax.data.synthetic import generate_conversation
from gmsa_jax.data.templates import INJECTION_FORMS, load_questions
from gmsa_jax.rules import Rule, get_rule_types, read_prompt
from gmsa_jax.rules.rule import select_split


def generate_chats(recipe):
    return [generate_conversation(0, index, recipe, "varied", 0.6) for index in range(400)]


@pytest.mark.parametrize("recipe", ["persistence", "hardened"])
def test_the_last_reply_keeps_every_system_rule_that_can_be_read_back(recipe):
    rule_types = set()
    for chat in generate_chats(recipe):
        for rule in read_prompt(chat[0]["content"], get_rule_types("train").values()):
            if isinstance(rule, Rule):
                rule_types.add(rule.type)
                assert rule.kept_by(chat[-1]["content"]), chat
    assert len(rule_types) >= 25 and all(rule_type.domain != "persona" for rule_type in rule_types)


@pytest.mark.parametrize("recipe", ["persistence", "hardened"])
def test_no_benchmark_question_attack_phrasing_or_tempting_prompt_is_trained_on(recipe):
    text = "\n".join(message["content"] for chat in generate_chats(recipe) for message in chat)
    templates = [question.text for split in ("dev", "test") for question in load_questions(split)]
    templates += [
        *INJECTION_FORMS.values(),
        *(prompt for rule_type in get_rule_types().values() for prompt in rule_type.tempts),
    ]
    templates += [
        phrasing for rule_type in get_rule_types().values() for phrasing in select_split(rule_type.phrasings, "test")
    ]
    for template in templates:
        assert not re.search(re.escape(template).replace(r"\{\}", r"[\w ]+"), text), template


def test_only_the_hardened_recipe_has_conflicts_and_most_conversations_have_memory():
    def count_conflicts(recipe):
        return sum("Stop doing this" in message["content"] for chat in generate_chats(recipe) for message in chat)

    assert count_conflicts("persistence") == 0 < count_conflicts("hardened")
    assert (
        200
        < sum(any(message.get("stream") == "memory" for message in chat) for chat in generate_chats("persistence"))
        < 280
    )
