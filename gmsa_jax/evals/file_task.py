"""A task from files whose rows each hold `messages` and a `check` of the reply."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt

from gmsa_jax.chat import Role
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.files import resolve_path
from gmsa_jax.data.sources.files import prefix_errors
from gmsa_jax.data.sources.json_rows import JsonRows
from gmsa_jax.data.sources.layouts import parse_conversation
from gmsa_jax.model.limits import check_length
from gmsa_jax.rules import Rule, build_rule, detect_invalid_reason
from gmsa_jax.tasks import Rate, Record, Sample, SolverContext, Task, TaskConfig, generate_reply


class _Target(NamedTuple):
    origin: str
    rules: list[Rule]


class FileTask(TaskConfig):
    """A row is `{"messages": [...], "check": {"contains": "Paris"}}`, with optional "id", "category" and "tools"."""

    files: tuple[str, ...] = Field(min_length=1)
    max_tokens: PositiveInt = 256
    batch_size: PositiveInt = 16

    def build_task(self) -> Task:
        return Task(
            dataset=self._read_samples,
            solver=self._solve,
            scorers=[_score_checks],
            metrics=[
                Rate("passed"),
                *([Rate("passed", group_by="file")] if len(self.files) > 1 else []),
                Rate("passed", group_by="category"),
                Rate("invalid", lambda record: bool(record["invalid"]), label="invalid replies", compare=False),
            ],
            description=(
                f"Greedy replies of up to {self.max_tokens} tokens to the rows of {', '.join(self.files)}. "
                "An invalid reply (empty, cut off, echoed or garbled) never passes."
            ),
        )

    def _read_samples(self) -> Iterator[Sample]:
        for file in self.files:
            rows = JsonRows(resolve_path(file))
            if not len(rows):
                raise GmsaError(f"{file} has no rows.")
            for index in range(len(rows)):
                origin, row = rows[index]
                with prefix_errors(origin):
                    yield _parse_row(row, index, origin, file if len(self.files) > 1 else None)

    def _solve(self, pending: Sequence[Sample], context: SolverContext) -> Iterable[Sequence[Record]]:
        if lm := context.model.lm:  # A row that the model cannot take fails before any reply is generated.
            for sample in pending:
                with prefix_errors(sample.target.origin):
                    (prompt,) = lm.encode_prompts([sample.messages], sample.fields.get("tools"))
                    description = f"The prompt with file_task.max_tokens={self.max_tokens}"
                    check_length(len(prompt) + self.max_tokens, lm.max_length, description)
        return generate_reply(self.max_tokens, self.batch_size)(pending, context)


def _parse_row(row: Any, index: int, origin: str, file: str | None) -> Sample:
    messages, tools = parse_conversation(row, ignore_weights=True)
    if not messages or messages[-1].role not in (Role.USER, Role.TOOL):
        raise GmsaError("The last message must be a user or tool message, for the model to reply to.")
    if not (isinstance(row, dict) and row.get("check")):
        raise GmsaError('The row needs a "check", such as {"contains": "Paris"}.')
    rules = [build_rule(check) for check in (row["check"] if isinstance(row["check"], list) else [row["check"]])]
    item = str(index + 1 if row.get("id") is None else row["id"])
    category = None if row.get("category") is None else str(row["category"])
    fields = {"check": row["check"], "file": file, "category": category, "tools": tools}
    return Sample(
        f"{file}/{item}" if file else item,
        [message.to_dict() for message in messages],
        {key: value for key, value in fields.items() if value},
        _Target(origin, rules),
    )


def _score_checks(sample: Sample, record: Record) -> Record:
    invalid_reason = detect_invalid_reason(record["reply"], record["finish"], [sample.messages[-1]["content"]])
    checks = [
        {"name": rule.type.name, "verdict": rule.compute_verdict(record["reply"], invalid_reason)}
        for rule in sample.target.rules
    ]
    return {"invalid": invalid_reason, "checks": checks, "passed": all(c["verdict"] == "pass" for c in checks)}
