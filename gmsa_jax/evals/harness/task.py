"""The `harness` section: run lm-evaluation-harness tasks, and add intervals to their scores."""

import json
import math
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from pydantic import Field, NonNegativeInt, PositiveInt

from gmsa_jax.core.errors import GmsaError, UnknownNameError
from gmsa_jax.data.corpus import sample_persona
from gmsa_jax.runs.records import Record
from gmsa_jax.runs.statistics import Estimate, estimate_mean, estimate_rate
from gmsa_jax.tasks import CustomMetrics, Sample, SolverContext, Task, TaskConfig, compare_models, group_by

_ALLOW_CODE_VARIABLE = "HF_ALLOW_CODE_EVAL"  # HumanEval's metric reads it, in addition to the harness's own flag.

type _Scores = dict[tuple[str, int, int], float]
"""By (subtask, document, index in the document's list of scores)."""


class Harness(TaskConfig):
    """Each harness task is one sample, so an interrupted run resumes at the start of the unfinished task.

    Args:
        tasks: Names of harness tasks or groups.
        limit: The number of documents per task, or per subtask of a group.
        shots: The number of few-shot examples; by default the task's own.
        chat: Whether prompts use the chat template. `humaneval` expects plain text, which does not activate gates.
        system: The system prompt. None varies it over prompts held out from training; "" gives none.
        run_code: Allow a task to execute generated code on this machine, without a sandbox.
        task_folder: A directory of additional task definitions.
        batch_size: The number of requests that run at once.
    """

    tasks: tuple[str, ...] = Field(("arc_easy", "ifeval", "mmlu"), min_length=1)
    limit: PositiveInt | None = None
    shots: NonNegativeInt | None = None
    chat: bool = True
    system: str | None = None
    run_code: bool = False
    task_folder: str | None = None
    batch_size: PositiveInt = 16

    def build_task(self) -> Task:
        return Task(
            dataset=[Sample(name) for name in dict.fromkeys(self.tasks)],
            solver=self._run_tasks,
            metrics=[CustomMetrics(compute_harness_metrics)],
            requires_local_model=True,
        )

    def describe_items(self) -> dict[str, str]:
        return {name: name for name in self.tasks}

    def _run_tasks(self, samples: Sequence[Sample], context: SolverContext) -> Iterator[list[Record]]:
        try:
            from lm_eval.evaluator import simple_evaluate
            from lm_eval.tasks import TaskManager

            from gmsa_jax.evals.harness.adapter import HarnessModel
        except ImportError:
            raise GmsaError("The harness section needs lm-eval: pip install 'gmsa-jax[harness]'.") from None
        manager = TaskManager(include_path=self.task_folder and str(Path(self.task_folder).expanduser()))
        for name in self.tasks:
            if name not in manager.all_tasks:
                raise UnknownNameError("harness task", name, manager.all_tasks)
        model = HarnessModel(context.lm, self.batch_size, self._select_system_prompt)
        for sample in samples:
            try:
                with mock.patch.dict(os.environ, {_ALLOW_CODE_VARIABLE: str(int(self.run_code))}):
                    output = simple_evaluate(
                        model,
                        tasks=[sample.id],
                        task_manager=manager,
                        limit=self.limit,
                        num_fewshot=self.shots,
                        apply_chat_template=self.chat,
                        fewshot_as_multiturn=self.chat,
                        confirm_run_unsafe_code=self.run_code,
                        bootstrap_iters=0,
                    )
            except (ValueError, OSError) as error:
                if "confirm_run_unsafe_code" in str(error) or _ALLOW_CODE_VARIABLE in str(error):
                    advice = "Set harness.run_code=true, in a sandbox."
                    raise GmsaError(f"The task {sample.id} executes generated code. {advice}") from None
                raise GmsaError(f"The task {sample.id} could not run: {error}") from error
            yield [json.loads(json.dumps(_build_record(sample.id, output), default=_convert_to_json))]

    def _select_system_prompt(self, request: str) -> str:
        return sample_persona(random.Random(request), "test") if self.system is None else self.system


def compute_harness_metrics(records_by_model: Mapping[str, Sequence[Record]]) -> dict[str, Any]:
    """Return each model's estimates, their paired differences, and the values that the harness reported."""
    scores = {
        model: {name: values for record in records for name, values in _collect_scores(record).items()}
        for model, records in records_by_model.items()
    }
    return {
        "models": {model: {name: _estimate_score(own[name]) for name in own} for model, own in scores.items()},
        "differences": compare_models(scores, _estimate_differences),
        "reported": {model: {r["item"]: r["reported"] for r in own} for model, own in records_by_model.items()},
    }


def _convert_to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _build_record(task: str, output: Mapping[str, Any]) -> Record:
    samples = [
        {
            "task": subtask,
            "doc": sample["doc_id"],
            "prompts": sample["arguments"],
            "replies": sample["filtered_resps"],
            "hash": sample["doc_hash"],
            "scores": {f"{metric},{sample['filter']}": sample[metric] for metric in sample["metrics"]},
        }
        for subtask, subtask_samples in output["samples"].items()
        for sample in subtask_samples
    ]
    reported = {
        subtask: {key: x for key, x in results.items() if "," in key and isinstance(x, float) and math.isfinite(x)}
        for subtask, results in output["results"].items()
    }
    return {"item": task, "reported": reported, "samples": samples}


def _collect_scores(record: Record) -> dict[str, _Scores]:
    """Return the per-document scores of the metrics that the harness averages. Perplexity, for one, has none."""
    scores: dict[str, _Scores] = {}
    for subtask, samples in group_by(record["samples"], "task").items():
        for metric, reported in record["reported"].get(subtask, {}).items():
            by_document = [
                (sample["doc"], sample["scores"][metric]) for sample in samples if metric in sample["scores"]
            ]
            values = {
                (subtask, document, index): value
                for document, entry in by_document
                for index, value in enumerate(entry if isinstance(entry, list) else [entry])
            }
            is_numeric = values and all(isinstance(value, int | float) for value in values.values())
            if is_numeric and math.isclose(sum(values.values()) / len(values), reported, abs_tol=1e-9):
                name = f"{record['item']} {metric.removesuffix(',none')}"
                scores.setdefault(name, {}).update({key: float(value) for key, value in values.items()})
    return scores


def _estimate_score(scores: _Scores) -> Estimate:
    documents = [key[:2] for key in scores]
    if set(scores.values()) <= {0, 1}:
        return estimate_rate([bool(value) for value in scores.values()], documents)
    return estimate_mean(list(scores.values()), documents)


def _estimate_differences(first: Mapping[str, _Scores], second: Mapping[str, _Scores]) -> dict[str, Estimate]:
    return {
        name: estimate_mean([value - second[name][key] for key, value in scores.items()], [key[:2] for key in scores])
        for name, scores in first.items()
        if scores.keys() == second.get(name, {}).keys()
    }
