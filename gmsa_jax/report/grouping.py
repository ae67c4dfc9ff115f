"""Partitioning runs into groups that can be compared."""

from collections.abc import Callable, Mapping

from gmsa_jax.report.findings import format_list


def group_comparable[T](
    subject: str, members: Mapping[str, T], find_difference: Callable[[Mapping[str, T]], str | None]
) -> tuple[list[dict[str, T]], list[str]]:
    """Return groups of mutually comparable `members`, and a sentence on why each later group is separate.

    Args:
        subject: What is compared, for the sentences.
        members: The runs, by name.
        find_difference: Returns why a pair of members is not comparable, or None if it is.
    """
    groups, reasons = list[dict[str, T]](), list[str]()
    for name, member in members.items():
        conflicts = []
        for group in groups:
            differences = ((other, find_difference({other: group[other], name: member})) for other in group)
            if (conflict := next((pair for pair in differences if pair[1]), None)) is None:
                group[name] = member
                break
            conflicts.append(conflict)
        else:
            groups.append({name: member})
            if conflicts:
                others = format_list([other for other, _ in conflicts])
                reasons.append(f"{name} is not comparable with {others} on {subject}: {conflicts[0][1]}.")
    return groups, reasons
