"""The report of an analysis run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gmsa_jax.analysis.run import TASK_KEY, compute_run_metrics, compute_task_metrics, load_task_configs
from gmsa_jax.report import analyze_renderers  # noqa: F401  (registers the renderers)
from gmsa_jax.report.blocks import Example, Section, build_finding_section
from gmsa_jax.report.registry import RENDERERS, TaskResult
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.tasks import Record, TaskConfig, group_by

compute_metrics = compute_run_metrics


def build_sections(run: Run) -> list[Section]:
    finding, *others = describe_records(load_task_configs(run), run.records())
    return [replace(finding, in_terminal=False), *others]  # It only quotes tables that the terminal prints.


def describe_records(task_configs: Mapping[str, TaskConfig], records: Sequence[Record]) -> list[Section]:
    """Return the finding, then each experiment's sections and replies."""
    metrics, findings, sections = compute_task_metrics(task_configs, records), list[str](), list[Section]()
    for name, task_records in group_by(sorted(records, key=lambda record: record["conversation"]), TASK_KEY).items():
        report = RENDERERS[f"analyze.{name}"](
            TaskResult(name, task_configs[name].to_dict(), metrics[name], task_records)
        )
        findings += report.findings
        sections += report.sections
        for model, model_records in group_by(task_records, "model").items():
            if examples := [example for example in map(_build_example, model_records) if example.replies]:
                sections.append(Section(f"Replies in {name}: {model}", examples=examples))
    return [build_finding_section(findings), *sections]


def _build_example(record: Record) -> Example:
    replies = record.get("replies", {}) | {f"rule {i} alone": r for i, r in enumerate(record.get("alone", ()), 1)}
    replies |= {"reply": record["reply"]} if "reply" in record else {}
    rules = [(f"rule {i}", rule["text"]) for i, rule in enumerate(record["rules"], 1)] if replies else []
    return Example(
        record["item"],
        [*rules, ("user", record.get("question", ""))],
        [(name, reply["text"], _format_verdicts(reply)) for name, reply in replies.items()],
    )


def _format_verdicts(reply: Record) -> str:
    return " ".join(reply["invalid"] if verdict == "invalid" else verdict for verdict in reply["verdicts"])
