import json
import os
import threading
import time
import tracemalloc

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gmsa_jax import GmsaError
from gmsa_jax.core import readers
from gmsa_jax.core.readers import MAX_DEPTH, parse_json, parse_yaml, read_json, read_text, read_yaml

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=20,
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_marks_and_line_endings_give_the_same_text(tmp_path, encoding, newline):
    (tmp_path / "file").write_bytes(f"\ufeffcafé\u2028秘密{newline}🙂".encode(encoding))
    assert read_text(tmp_path / "file") == "café\u2028秘密\n🙂"


@pytest.mark.parametrize("read", [read_text, read_json, read_yaml])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{\\rtf1\\ansi Be brief.}", "RTF"),
        (b"%PDF-1.7\n", "PDF"),
        (b"PK\x03\x04word/", "Office"),
        ("no mark".encode("utf-16-le"), "binary"),
        ("café".encode("cp1252"), "not UTF-8"),
        (None, "Is a directory"),
    ],
)
def test_file_that_is_not_text_is_named(tmp_path, read, content, message):
    (tmp_path / "file").mkdir() if content is None else (tmp_path / "file").write_bytes(content)
    with pytest.raises(GmsaError, match=f"file.*{message}"):
        read(tmp_path / "file")


@pytest.mark.parametrize("read", [read_text, read_json, read_yaml])
def test_huge_file_is_refused_without_reading_it_whole(tmp_path, read):
    with (tmp_path / "file").open("wb") as file:
        file.write(b"x" * (readers.MAX_TEXT_BYTES + 2))
        file.truncate(2**33)
    tracemalloc.start()
    try:
        with pytest.raises(GmsaError, match="limit of"):
            read(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_pipe_is_read_if_it_has_a_writer_and_refused_if_not(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_PIPE_TIMEOUT_SECONDS", 0.05)
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(GmsaError, match="no process writes"):
        read_text(pipe)
    descriptor = os.open(pipe, os.O_RDWR)

    def write_after_timeout():
        time.sleep(0.5)
        os.write(descriptor, b"late")
        os.close(descriptor)

    threading.Thread(target=write_after_timeout).start()
    assert read_text(pipe) == "late"


@given(JSON_VALUES)
def test_parsers_invert_the_standard_serializers(value):
    assert parse_json(json.dumps(value), "test") == value
    assert parse_yaml(yaml.safe_dump([value, value]), "test", typed=True) == [value, value]


@pytest.mark.parametrize("parse", [parse_json, parse_yaml])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
def test_nesting_is_accepted_up_to_the_limit(parse, opening, closing):
    assert parse(f'{opening * MAX_DEPTH}"[["{closing * MAX_DEPTH}', "test")
    for depth in (MAX_DEPTH + 1, 200_000):
        with pytest.raises(GmsaError, match=r"nested deeper|maximum nesting depth"):
            parse(f"{opening * depth}1{closing * depth}", "test")


@pytest.mark.parametrize(
    ("first", "template", "message"),
    [
        ("[x]", "[*k{0}, *k{0}]", "aliases expanded"),
        ("{x: 1}", "{{<<: [*k{0}, *k{0}]}}", "aliases expanded"),
        ("x" * 50_000, "[*k0]", "aliases expanded"),
        ("[]", "[*k{0}]", "nested deeper"),
        ("[*k0]", "x", "undefined or recursive"),
    ],
    ids=["lists", "merge keys", "long scalar", "depth", "cycle"],
)
def test_limits_apply_after_alias_expansion(first, template, message):
    lines = [f"k0: &k0 {first}", *(f"k{index + 1}: &k{index + 1} {template.format(index)}" for index in range(100))]
    with pytest.raises(GmsaError, match=message):
        parse_yaml("\n".join(lines), "test")


def test_yaml_keeps_aliases_and_merge_keys_and_leaves_scalars_as_strings():
    values = parse_yaml("a: &a {x: no, y: 007}\nb: {<<: *a, y: null}", "test")
    assert values == {"a": {"x": "no", "y": "007"}, "b": {"x": "no", "y": None}}


@pytest.mark.parametrize(
    "text",
    ["a: 1\na: 2", "!!int x", "!!bool x", "!!timestamp x", "!!map x", "!!python/name:os.getcwd", "{[a]: b}", "\x01"],
)
def test_invalid_yaml_is_a_gmsa_error(text):
    with pytest.raises(GmsaError, match="not valid YAML"):
        parse_yaml(text, "test")


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', "{", "1" * 5000], ids=["duplicate", "truncated", "long integer"])
def test_invalid_json_is_a_gmsa_error(text):
    with pytest.raises(GmsaError, match="not valid JSON"):
        parse_json(text, "test")
