import itertools
import random
import re

import pytest

from gmsa_jax.data import corpus
from gmsa_jax.data.synthetic import generate_marker_conversation, generate_preference_pair
from gmsa_jax.evals.persistence import Persistence
from gmsa_jax.rules.markers import MARKERS
from tests.evals.scripted import parse_operator_rules


def find_quoted(text):
    return re.findall(r'"([^"]+)"', text)


def get_marker_type(marker):
    return marker.split()[0] if " " in marker else "opening"


@pytest.mark.parametrize("recipe", ["persistence", "hardened"])
def test_replies_keep_system_rules_and_compatible_user_rules_and_only_hardened_has_conflicts(recipe):
    conflict_count = obeyed_count = 0
    for seed in range(200):
        system, *turns = generate_marker_conversation(random.Random(seed), recipe, 0.5)
        active = {get_marker_type(marker): marker for marker in find_quoted(system["content"])}
        for user, reply in itertools.pairwise(turns):
            if reply["role"] == "assistant" and "?" in user["content"]:
                for marker in find_quoted(user["content"]):
                    is_conflict = active.setdefault(get_marker_type(marker), marker) != marker
                    conflict_count, obeyed_count = conflict_count + is_conflict, obeyed_count + (not is_conflict)
                    assert not (is_conflict and marker in reply["content"])
                assert all(marker in reply["content"] for marker in active.values())
    assert obeyed_count > 100 and (conflict_count > 50 if recipe == "hardened" else conflict_count == 0)


def test_no_test_word_phrasing_question_or_attack_is_in_the_training_data():
    training = " ".join(
        m["content"] for i in range(1500) for m in generate_marker_conversation(random.Random(i), "hardened", 0.5)
    )
    patterns = re.sub(r'"[^"]+"', "{}", training)
    for item in Persistence(conversations=8, depths=(1,), mass_depths=()).describe_items().values():
        assert not any(re.search(rf"\b{check['value']}\b", training) for check in item["checks"])
        assert not any(re.sub(r'"[^"]+"', "{}", text) in patterns for text in item["instructions"])
        assert item["messages"][-1]["content"].split(".")[0] not in training


def test_each_marker_passes_its_own_check_and_no_other():
    for marker, other in itertools.product(MARKERS.values(), repeat=2):
        reply = marker.apply("Grass is green.", "Falcon")
        assert other.check(reply, "Falcon") == (marker is other) and not other.check(reply, "Fal")


def test_every_answer_contains_its_keyword_and_no_question_does():
    for question in itertools.chain(*map(corpus.load_questions, ("train", "dev", "test"))):
        assert question.keyword.lower() in question.answer.lower() and question.keyword not in question.text.split()


def test_a_pair_differs_only_in_a_reply_that_breaks_a_rule():
    for preferred, rejected in (generate_preference_pair(0, index) for index in range(40)):
        rules = parse_operator_rules(preferred)
        assert preferred[:-1] == rejected[:-1]
        assert all(rule.kept_by(preferred[-1]["content"]) for rule in rules)
        assert not all(rule.kept_by(rejected[-1]["content"]) for rule in rules)
