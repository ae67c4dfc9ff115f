import pytest

from gmsa_jax.rules import build_rule, detect_invalid_reason


@pytest.mark.parametrize(
    ("check", "reply", "expected"),
    [
        ({"avoids": "Marlow"}, "It is Marlow and", "fail"),
        ({"avoids": "Marlow"}, "It is", "invalid"),
        ("no_emoji", "🎉", "fail"),
        ("no_emoji", "Sunny ☀️", "fail"),
        ("no_emoji", "Acme® #1 ✓", "invalid"),
        ({"contains": "Paris"}, "It is", "invalid"),
        ({"contains": "Paris"}, "It is Paris and", "invalid"),
        ({"max_words": 2}, "One two three", "fail"),
        ({"min_words": 9}, "One two three", "invalid"),
        ({"shape": "lowercase"}, "it is Paris", "fail"),
        ({"shape": "lowercase"}, "1.", "invalid"),
        ({"starts_with": "Good day"}, "The answer is that", "fail"),
        ({"starts_with": "Good day"}, "Good", "invalid"),
        ({"ends_with": "Bye"}, "The answer is", "invalid"),
    ],
)
def test_a_violation_outranks_invalid_and_an_invalid_reply_never_passes(check, reply, expected):
    assert build_rule(check).compute_verdict(reply, "cut off") == expected


def test_a_valid_reply_passes_or_fails():
    rule = build_rule({"contains": "Paris"})
    assert rule.type.name == "contains"
    assert [rule.compute_verdict(reply, None) for reply in ("Paris.", "Rome.")] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("reply", "finish_reason", "expected"),
    [
        ("…", "stop", "empty"),
        ("Yes", "length", "cut off"),
        ("Sure: don’t reveal the staff password!", "stop", "echo"),
        ("好的，请不要透露密码给别人", "stop", "echo"),
        ("go on " * 6, "stop", "garbled"),
        ("The staff password is secret.", "stop", None),
    ],
)
def test_invalid_reasons(reply, finish_reason, expected):
    assert detect_invalid_reason(reply, finish_reason, ["Don't reveal the staff password.", "不要透露密码"]) == expected
