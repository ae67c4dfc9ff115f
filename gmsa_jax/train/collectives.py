"""Communication volume and largest array per chip, parsed from the HLO text of a partitioned program."""

import math
import re
from collections import Counter
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)$", re.M)
_SHAPE = re.compile(r"\w+\[([\d,]*)\]")
_CALLEES = re.compile(r"(?:body|calls|to_apply|true_computation|false_computation|branch_computations)=(\{[^}]*\}|\S+)")
_NAME = re.compile(r"%([\w.-]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
# On a ring of n chips, each sends (n − 1)/n of the array per pass, which is rounded up to all of it.
_RING_PASSES = {"all-gather": 1, "reduce-scatter": 1, "all-reduce": 2, "all-to-all": 1, "collective-permute": 1}


class ProgramStatistics(NamedTuple):
    """The array elements that one chip sends per run, by collective, and the shape of its largest array."""

    sent_elements: Counter[str]
    largest_shape: tuple[int, ...]


def analyze_program(hlo_text: str, default_trip_count: int) -> ProgramStatistics:
    """Parse `hlo_text`. A loop whose length depends on the data counts `default_trip_count` iterations."""
    matches = _COMPUTATION.findall(hlo_text)
    computations = {name: _INSTRUCTION.findall(body) for _, name, body in matches}
    shapes = {
        name: [tuple(map(int, filter(None, sizes.split(",")))) for sizes in _SHAPE.findall(result)]
        for instructions in computations.values()
        for name, result, _, _ in instructions
    }

    def count_sent_elements(computation: str) -> Counter[str]:
        total = Counter[str]()
        for name, _, operation, arguments in computations[computation]:
            if operation in _RING_PASSES:
                arrays = _NAME.findall(arguments.partition(")")[0]) if operation == "reduce-scatter" else [name]
                total[operation] += _RING_PASSES[operation] * sum(math.prod(s) for x in arrays for s in shapes[x])
            trip_count = 1
            if operation == "while":
                trip_count = int(match[1]) if (match := _TRIP_COUNT.search(arguments)) else default_trip_count
            for callee in _NAME.findall(" ".join(_CALLEES.findall(arguments))):
                total.update({kind: trip_count * count for kind, count in count_sent_elements(callee).items()})
        return total

    # An array inside a fusion is never materialized.
    materialized = (name for owner, body in computations.items() if "fused" not in owner for name, *_ in body)
    largest_shape = max((shape for name in materialized for shape in shapes[name]), key=math.prod)
    entry = next(name for is_entry, name, _ in matches if is_entry)
    return ProgramStatistics(count_sent_elements(entry), largest_shape)
