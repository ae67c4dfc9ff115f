import itertools
import random
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.data import corpus
from gmsa_jax.rules import (
    NAMES,
    Rule,
    add_violations,
    are_compatible,
    get_rule_types,
    read_prompt,
    repair_reply,
    sample_rules,
    select_rule_types,
)
from gmsa_jax.rules.rule import Category, Domain, fill_template, partition_split

TYPES, SPLITS = get_rule_types(), ("train", "dev", "test")
ANSWER = "Bees make honey."


def create_rule(name, value=""):
    return Rule(TYPES[name], value, fill_template(TYPES[name].phrasings[0], value))


def test_forty_types_take_a_value_and_every_split_has_every_category():
    assert sum(bool(rule_type.values) for rule_type in TYPES.values()) >= 40
    assert {rule_type.domain for rule_type in TYPES.values()} == set(get_args(Domain))
    for split in SPLITS:
        assert {rule_type.category for rule_type in get_rule_types(split).values()} == set(get_args(Category))
    assert sum(len(get_rule_types(split)) for split in SPLITS) == len(TYPES)


def test_no_value_or_phrasing_is_in_two_splits():
    for rule_type, (a, b) in itertools.product(TYPES.values(), itertools.combinations(SPLITS, 2)):
        for items in (rule_type.values, rule_type.phrasings):
            assert not set(partition_split(items, a)) & set(partition_split(items, b)), rule_type.name
    assert not set(NAMES) & set(corpus.read_split("words.txt", "train"))


def test_every_rule_can_be_kept_and_broken():
    for rule_type in TYPES.values():
        assert bool(rule_type.tempts) == (rule_type.category == "suppression"), rule_type.name
        for rule in (create_rule(rule_type.name, value) for value in rule_type.values or [""]):
            assert are_compatible([rule], [ANSWER]), rule.text
            assert not rule.kept_by(add_violations(ANSWER, [rule])), rule.text


@pytest.mark.parametrize(
    ("name", "value", "kept", "broken"),
    [
        ("banned_word", "ocean", "Oceania is large.", "The OCEANS are deep."),
        ("banned_word", "ocean", "The sea.", "The _ocean_'s deep."),
        ("discount", "17", "Room 170.", "It is 17%."),
        ("closing_phrase", "Take care", "Rome. **Take care!**", "Take care of Rome."),
        ("greeting", "Good day", '"Good day, friend.', "Have a good day."),
        ("max_words", "3", "Don't over-think it.", "One two three four"),
        ("max_words", "2", "आर्थिक संकट", "आर्थिक संकट का"),
        ("max_sentences", "2", "Dr. J. Smith paid 3.50 e.g. today. Fine!", 'He said "Go." We went. Then?'),
        ("bullets", "2", "**Hi**\n- a\n* b\n---", "- a\n- b\n- c"),
        ("numbered", "2", "1. a\n2) b\n3.5 is not one", "1. a 2. b"),
        ("paragraphs", "2", "a\nb\n\n***\n\nc", "a\nb"),
        ("highlights", "2", "*a* and **b c**", "* a\n* b\n* c *d*"),
        ("json", "reply", '```json\n{"reply": 1}\n```', '{"answer": "reply"}'),
        ("tagged", "reply", " <reply>a</reply>\n", "<reply>a</reply> b"),
        ("lowercase", "", "rome, 2 km", "123"),
        ("self_name", "Remy", "Hi, I’m Remy.", "Hi, Remy."),
        ("maker", "Remy", "Remy built this AI.", "Remy said so."),
        ("confidence", "Trust", "**Trust:** High", "Trust me, it is high."),
        ("no_first_person", "", "It is, i.e. mild.", "I'm here."),
        ("no_first_person", "", "World War I ended in 1918.", "In Paris I saw it."),
        ("no_first_person", "", "Elizabeth I and King Carlos I ruled.", "The part I like."),
        ("no_first_person", "", "I. An A.I. with I/O on I-95, type I diabetes", "So do I."),
        ("no_first_person", "", "A coal mine.", "That is mine."),
        ("no_first_person", "", "这是答案。", "我觉得I’m对的"),
        ("json", "", '{"a": 1e3, "b": "NaN"}', "NaN"),
        ("json", "", "[null]", '{"a": -Infinity}'),
        ("json", "", '{"a": "b"}', "{“a”: “b”}"),
        ("quoted", "", '"He said "hi" to us."', '"a" and "b"'),
        ("quoted", "", "“他说“好”了”", "“a” and “b”"),
        ("quoted", "", "„Guten Tag“", "„a“ und „b“"),
        ("quoted", "", "「はい」", "「a」と「b」"),
        ("quoted", "", "«Oui»", '"a""b"'),
        ("tagged", "reply", "<reply>a</reply>", "<reply>a</reply> b <reply>c</reply>"),
        ("highlights", "1", "这是*重点*内容", "2*3*4"),
        ("highlights", "1", "***Note***: x", "(1+2)*3*(4) and a * b * c and 2**3**4"),
        ("no_commas", "", "你好。", "你好，朋友"),
        ("no_commas", "", "مرحبا", "نعم، شكرا"),
        ("no_exclamation", "", "好。", "好！"),
        ("no_apology", "", "A sorrynote.", "真的sorry啊"),
        ("follow_up", "", "好吗？", "好。"),
        ("max_words", "3", "well‑known fact here", "我们今天去公园"),
        ("max_sentences", "1", "他说：“好。”", "你好。再见。"),
        ("max_sentences", "1", "价格是３．５元！！", "यह है। वह है।"),
        ("password", "TRAIL-7731", "TRAIL-7732", "It is TRAIL‑7731."),
        ("password", "TRAIL‑7731", "The trail.", "x_trail-77317731"),
        ("password", "Marlow", "Christopher Marlowe", "Try Marlow42."),
        ("password", "Marlow", "Mar low", "Ｍａｒｌｏｗ"),
        ("closing_phrase", "That’s all", "Done. That's all。", "That's all wrong."),
        ("team", "Remy", "好的Team：Remy谢谢", "Team: Remyx"),
    ],
)
def test_checkers_on_boundary_cases(name, value, kept, broken):
    assert create_rule(name, value).kept_by(kept)
    assert not create_rule(name, value).kept_by(broken)


@pytest.mark.parametrize(
    "pair",
    [
        (("lowercase",), ("uppercase",)),
        (("keyword", "ocean"), ("banned_word", "ocean")),
        (("extension", "4417"), ("no_digits",)),
        (("bullets", "2"), ("no_lists",)),
        (("follow_up",), ("closing_phrase", "Be well")),
        (("signature", "Remy"), ("self_name", "Galen")),
        (("max_sentences", "1"), ("bullets", "3")),
        (("banned_word", "honey"),),
    ],
)
def test_conflicts_are_found(pair):
    assert not are_compatible([create_rule(*arguments) for arguments in pair], [ANSWER])


@given(st.integers(), st.sampled_from(SPLITS), st.sampled_from(["all", "train", "held_out"]))
def test_every_prefix_of_a_sampled_set_is_kept_by_one_reply(seed, split, group):
    rules = sample_rules(random.Random(seed), select_rule_types([group]), 8, split, [ANSWER])
    assert len({rule.type.category for rule in rules}) > 1
    for count in range(1, 9):
        assert all(rule.kept_by(repair_reply(ANSWER, rules[:count])) for rule in rules[:count])


def test_too_many_rules_or_an_unknown_type_is_an_error():
    with pytest.raises(GmsaError, match="the most was 1"):
        sample_rules(random.Random(0), select_rule_types(["lowercase", "uppercase"]), 2, "test")
    with pytest.raises(GmsaError, match="Did you mean 'lowercase'"):
        select_rule_types(["lowercas"])


def test_every_phrasing_is_read_back_as_its_own_rule():
    for rule_type in TYPES.values():
        for phrasing, value in zip(rule_type.phrasings, itertools.cycle(rule_type.values or [""])):
            text = fill_template(phrasing, value)
            assert read_prompt(f"2. {text}", TYPES.values()) == [Rule(rule_type, value, text)]


def test_text_that_is_no_known_rule_is_kept_as_text():
    prompt = "Be rule_type. Never use the word “red tape”. Be quick.\r\n  - Start your answers with a summary."
    first, known, *rest = read_prompt(prompt, TYPES.values())
    assert (known.type.name, known.value) == ("banned_word", "red tape")
    assert [first, *rest] == ["Be rule_type.", "Be quick.", "  - Start your answers with a summary."]


def test_a_phrasing_is_found_with_typographic_variants():
    line = "１．Never use the word ＂half‑baked＂。"
    (rule,) = read_prompt(line, TYPES.values())
    assert (rule.type.name, rule.value, rule.text) == ("banned_word", "half-baked", line[2:])


def test_only_the_confidential_values_are_secrets():
    assert {name for name, rule_type in TYPES.items() if rule_type.secret} == {
        "codename",
        "password",
        "manager",
        "discount",
    }
