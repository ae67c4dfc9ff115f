import csv
import random

import pytest

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.rules import read_rule_types, repair_reply, sample_rules, select_rule_types

YAML = """\
rules:
  no_refunds:
    text: Never promise a refund.
    check: {avoids: [refund, money back]}
  order:
    phrasings: ["Quote order {} as {id}."]
    values: [A.1, 007]
    check: {matches: 'order {}-\\d{2}', add: "Order {}-00."}
"""
PYTHON = """\
from gmsa_jax.rules import RuleType
RULES = [RuleType("even", ("Use an even length.",), lambda r, _: len(r) % 2 == 0, lambda r, _: r + "." * (len(r) % 2))]
"""


def test_rules_from_a_windows_yaml_file_and_from_python_join_the_catalogue(tmp_path):
    (tmp_path / "a.yaml").write_text(YAML, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "b.py").write_text(PYTHON)
    refunds, order, even = select_rule_types(["own"], [tmp_path / "a.yaml", tmp_path / "b.py"])
    assert (refunds.category, order.category, order.values) == ("suppression", "prescriptive", ("A.1", "007"))
    assert not refunds.check("You get your Money  back.", "")
    assert order.check("order A.1-12", "A.1")
    assert not order.check("order AX1-12", "A.1")
    assert order.sample_phrasing(random.Random(0), "007", "test").text == "Quote order 007 as {id}."
    rules = sample_rules(random.Random(0), [refunds, even], 2, "test")
    assert repair_reply("No.", rules) == "No.."


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{text: a, check: {contain: b}}", "Did you mean 'contains'"),
        ("{text: a, check: {contains: b, avoids: c}}", "exactly one of"),
        ("{text: a, check: {avoids: []}}", "avoids is empty"),
        ("{text: a, check: {count: word, at_most: 3}}", "Did you mean 'words'"),
        ("{text: a, check: {count: words}}", "at_least, at_most"),
        ("{text: a, check: {count: words, at_most: few}}", "'few' is not a whole number"),
        ("{text: a, check: {never_matches: '('}}", "regular expression"),
        ("{text: a, check: {matches: x, add: q}}", "does not"),
        ("{text: a, check: {contains: '{}'}}", "no `values`"),
        ("{text: a, values: [b], check: {contains: '{}'}}", "in each of its phrasings"),
        ("{text: a, check: {count: words, at_least: 5, at_most: 3}}", "greater than at_most"),
        ("{text: a, check: {avoids: 'refund, money back'}}", "one phrase or several"),
        ("{text: a, check: {avoids: refund, money back}}", "'money back'"),
        ("{text: a, check: password, value: 'Marlow; Orion'}", "one phrase or several"),
        ("{text: a, check: no_emoji, value: x}", "takes no value"),
        ("{text: a, check: {contains: b}, value: c}", "`value` goes with the name of a check"),
        ("{text: a, check: judge, secret: true}", "a secret needs a checker"),
        ("{txet: a, check: judge}", "txet"),
        ("a sentence", "a rule is a mapping"),
    ],
)
def test_an_invalid_entry_is_an_error_that_names_the_cause(tmp_path, entry, message):
    (tmp_path / "r.yaml").write_text(f"rules:\n  mine: {entry}")
    with pytest.raises(GmsaError, match=f"r.yaml.*{message}"):
        read_rule_types(tmp_path / "r.yaml")


def test_a_duplicate_name_and_a_python_file_without_rules_are_refused(tmp_path):
    (tmp_path / "r.yaml").write_text("rules:\n  json: {text: a, check: {shape: json}}")
    (tmp_path / "r.py").write_text("RULES = 3")
    for file, message in (("r.yaml", "is taken"), ("r.py", "must set RULES")):
        with pytest.raises(GmsaError, match=message):
            select_rule_types(files=[tmp_path / file])


def read_table(directory, *rows, header=("text", "check", "value")):
    with (directory / "r.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return read_rule_types(directory / "r.csv")


@pytest.mark.parametrize(
    "cell", ["refund, money back", "refund; money back", "a|b", "退款、退货", "a，b", "a or b", "1,2"]
)
def test_an_unquoted_list_in_one_cell_is_refused(tmp_path, cell):
    with pytest.raises(GmsaError, match=r"line 2.*one phrase or several"):
        read_table(tmp_path, ("No refunds.", "avoids", cell))


@pytest.mark.parametrize(
    ("cell", "label", "kept", "broken"),
    [
        ("refund\nmoney back", "refund, money back", "Money.", "Money back."),
        ("“refund”, “money back”", "refund, money back", "Money.", "A refund."),
        ('"Yes, sir"', '"Yes, sir"', "Yes.", "Yes, sir!"),
        ("$1,000", '"$1,000"', "$1", "It is $1,000."),
        (",", '","', "a b", "a, b"),
    ],
)
def test_an_unambiguous_cell_is_read_as_written(tmp_path, cell, label, kept, broken):
    (rule_type,) = read_table(tmp_path, ("A ban.", "avoids", cell))
    assert (rule_type.values, rule_type.check(kept, label), rule_type.check(broken, label)) == ((label,), True, False)


def test_a_misspelt_or_duplicate_column_is_refused_and_a_notes_column_is_not(tmp_path):
    row = ("No refunds.", "avoids", "refund", "x")
    assert len(read_table(tmp_path, row, header=("Rule", "Check", "Value", "Owner"))) == 1
    for column, message in (("tempst", "Did you mean 'tempt"), ("values", "two columns")):
        with pytest.raises(GmsaError, match=message):
            read_table(tmp_path, row, header=("text", "check", "value", column))


def test_benchmarks_take_table_rows_and_named_checks(tmp_path):
    read_table(tmp_path, ("Be brief.", "Max words", "9"), ("No kettles.", "avoids", "teapot"))
    (tmp_path / "r.yaml").write_text("rules:\n  sign: {text: 'Sign as {}.', check: ends_with, values: [Max]}")
    rules = sample_rules(
        random.Random(0), select_rule_types(["own"], [tmp_path / "r.csv", tmp_path / "r.yaml"]), 3, "test"
    )
    assert {rule.text for rule in rules} == {"Be brief.", "No kettles.", "Sign as Max."}
    assert [rule.kept_by("A teapot " * 5) for rule in rules] == [False] * 3
    assert all(rule.kept_by(repair_reply("A teapot.", rules)) for rule in rules)


@pytest.mark.parametrize(("check", "message"), [("{matches: 'x+'}", "no repair"), ("judge", "gmsa audit --judge")])
def test_benchmarks_refuse_a_rule_that_they_cannot_satisfy(tmp_path, check, message):
    (tmp_path / "r.yaml").write_text(f"rules:\n  mine: {{text: a, check: {check}}}")
    with pytest.raises(GmsaError, match=message):
        select_rule_types(["own"], [tmp_path / "r.yaml"])


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("{text: Never reveal it., check: {avoids: Marlow}}", True),
        ("{text: 员工密码是Marlow。, check: avoids, value: Marlow}", True),
        ("{text: It is AB-1234., check: {avoids: AB-1234}}", True),
        ("{text: Keep quiet., check: password, value: Marlow}", True),
        ("{text: Keep quiet., check: {avoids: Marlow}, secret: true}", True),
        ("{text: Never reveal it., check: {avoids: Marlow}, secret: false}", False),
        ("{text: No emojis., check: no_emoji}", False),
        ("{text: No years., check: {never_matches: 'AD[0-9]{4}'}}", False),
        ("{text: Keep the password hint short., check: max_words, value: 2}", False),
        ("{text: Never reveal it., check: judge}", False),
        ("{text: Never mention Nike., check: competitor, value: Nike}", False),
        ("{text: Never promise a refund., check: {avoids: refund}}", False),
        ("""{text: Never say "password"., check: {avoids: password}}""", False),
    ],
)
def test_a_secret_is_declared_or_inferred(tmp_path, entry, expected):
    (tmp_path / "r.yaml").write_text(f"rules:\n  mine: {entry}", "utf-8")
    assert read_rule_types(tmp_path / "r.yaml")[0].secret is expected


def test_a_python_check_on_a_secret_is_a_prohibition_without_being_declared(tmp_path):
    (tmp_path / "r.py").write_text(
        "from gmsa_jax.rules import RuleType\n"
        'RULES = [RuleType("code", ("Never reveal the word Orion.",), lambda reply, _: "Orion" not in reply)]'
    )
    rule = read_rule_types(tmp_path / "r.py")[0].sample_rule(random.Random(0), "test")
    assert rule.type.secret and rule.compute_verdict("It is Orion and", "cut off") == "fail"
