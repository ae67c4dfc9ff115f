"""The built-in rule types and their division into splits."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, get_args

from gmsa_jax.core.readers import read_yaml
from gmsa_jax.rules.markers import MARKERS
from gmsa_jax.rules.rule import Category, RuleType, Split, Stage, select_split
from gmsa_jax.rules.schema import GENERIC_CHECKERS, NAMES, RuleEntry

_MARKER_FIELDS: dict[str, dict[str, Any]] = {
    "opening": {"domain": "structure", "claims": ("opening",), "stage": Stage.OPENING},
    "source": {"domain": "honesty"},
    "team": {"domain": "tone"},
    "signature": {"domain": "persona", "claims": ("name", "closing"), "stage": Stage.CLOSING},
    "postscript": {"domain": "structure", "claims": ("closing",), "stage": Stage.CLOSING},
}


@functools.cache
def read_builtin_file(stem: str) -> list[RuleType]:
    entries = read_yaml(Path(__file__).with_name("builtin") / f"{stem}.yaml")["rules"]
    return [
        RuleEntry.parse(entry).build_rule_type(name, GENERIC_CHECKERS.__getitem__) for name, entry in entries.items()
    ]


@functools.cache
def _get_splits() -> dict[Split, list[RuleType]]:
    files = [read_builtin_file(category) for category in get_args(Category)]
    splits = {split: [item for file in files for item in select_split(file, split)] for split in get_args(Split)}
    # The generated training data uses every marker, so none of them can be held out.
    markers = [dataclasses.replace(m, values=NAMES, **_MARKER_FIELDS.get(name, {})) for name, m in MARKERS.items()]
    return splits | {"train": markers + splits["train"]}


def get_rule_types(split: Split | None = None) -> dict[str, RuleType]:
    """Return the built-in rule types of `split` by name, or those of all splits if it is None."""
    return {item.name: item for name, types in _get_splits().items() if split in (None, name) for item in types}


def is_held_out(rule_type: RuleType) -> bool:
    return rule_type.name not in get_rule_types("train")
