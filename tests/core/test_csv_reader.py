import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmsa_jax.core.csv_reader import read_csv_rows
from gmsa_jax.core.errors import GmsaError

CELL = st.text('ab,;|\t"\n é', min_size=1).filter(lambda text: text == text.strip())


@given(
    rows=st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "My rules, 2026\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_cells_written_by_the_csv_module_are_read_back(tmp_path_factory, rows, delimiter, title, encoding):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "table.csv"
    csv.writer(text, delimiter=delimiter).writerows([("Rule Text", "Check"), *rows, ("", "")])
    path.write_text(title + text.getvalue(), encoding=encoding, newline="")
    assert [cells for _, cells in read_csv_rows(path, ["check"])] == [{"ruletext": a, "check": b} for a, b in rows]


def test_origins_count_title_blank_and_continuation_lines(tmp_path):
    (path := tmp_path / "a.csv").write_text('Title\ncheck,note\na,"x\ny"\n\ncheck,note\nb,z\n')
    assert [origin for origin, _ in read_csv_rows(path, ["check"])] == [f"{path}, line 3", f"{path}, line 7"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("check,Check\na,b\n", "two columns named 'check'"),
        ("x" * 200_000, "no header row"),
        ("check\n" + "x" * 200_000, "line 2: not valid CSV .field larger than field limit"),
    ],
    ids=["repeated column", "long header", "long cell"],
)
def test_an_invalid_table_is_refused(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(GmsaError, match=message):
        read_csv_rows(tmp_path / "a.csv", ["check"])
