import pytest

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.rules import build_rule, read_rule_types, register_checker
from gmsa_jax.rules.registry import CHECKERS


@pytest.fixture
def max_lines():
    @register_checker(prohibition=True)
    def max_lines(reply, value):
        return len(reply.splitlines()) <= int(value)

    yield max_lines
    CHECKERS.unregister("max_lines")


def test_a_registered_checker_works_in_a_mapping_and_in_both_file_forms(max_lines, tmp_path):
    (tmp_path / "r.yaml").write_text("rules:\n  short: {text: One line., check: {max_lines: 1}}")
    (tmp_path / "r.csv").write_text("text,check,value\nOne line.,max_lines,1")
    rule = build_rule({"max_lines": 1})
    assert [rule.compute_verdict(reply, "cut off") for reply in ("a", "a\nb")] == ["invalid", "fail"]
    for name in ("r.yaml", "r.csv"):
        (rule_type,) = read_rule_types(tmp_path / name)
        assert [rule_type.check(reply, *rule_type.values) for reply in ("a", "a\nb")] == [True, False]


def test_a_name_can_be_registered_again_only_by_the_same_definition(max_lines):
    assert register_checker(max_lines) is max_lines
    for name, message in (("max_lines", "already registered"), ("max_words", "built-in"), ("count", "built-in")):
        with pytest.raises(GmsaError, match=message):
            register_checker(lambda reply, value: True, name=name)


def test_errors_name_the_checker(max_lines):
    with pytest.raises(GmsaError, match="Did you mean 'max_lines'"):
        build_rule({"max_line": 1})
    with pytest.raises(GmsaError, match="'max_lines' raised ValueError"):
        build_rule({"max_lines": "few"}).kept_by("a")
