"""Metric declarations, and their computation from records."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gmsa_jax.core.config import merge_dicts
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.runs.records import Record
from gmsa_jax.runs.statistics import (
    Estimate,
    Observations,
    estimate_keyed_difference,
    estimate_keyed_mean,
    estimate_keyed_rate,
)

type RecordsByModel = Mapping[str, Sequence[Record]]

_VERDICT_VALUES = {"pass": 1.0, "fail": 0.0, "invalid": 0.0}


class MetricSpec(ABC):
    """A part of a task's entry in metrics.json."""

    @abstractmethod
    def compute(self, records_by_model: RecordsByModel) -> dict[str, Any]:
        """Return the values to merge into the task's metrics."""


@dataclass(frozen=True)
class Mean(MetricSpec):
    """A mean with a 95% bootstrap interval for each model, and paired differences between models.

    Args:
        name: The metric's key. With `group_by` the keys are "NAME@GROUP".
        value: The record field to aggregate (default: `name`), or a function of a record. A value is a number, a
            bool or a verdict ("pass" is 1; "fail" and "invalid" are 0), or a list or dict of them. None is skipped.
        group_by: A record field. Each of its values gets its own estimate.
        cluster_by: A record field. Records with equal values are resampled together; records without it, singly.
        label: The metric's title in reports (default: `name`).
        compare: Whether to compute the paired differences.
        lower_is_better: Whether reports name the lowest model first.
        observations: Replaces `value` for a metric whose unit spans several records. It maps one model's records to
            values by `(cluster, ...)`; differences are paired by those keys.
    """

    name: str
    value: str | Callable[[Record], Any] | None = None
    group_by: str | None = None
    cluster_by: str = "conversation"
    label: str | None = None
    compare: bool = True
    lower_is_better: bool = False
    observations: Callable[[Sequence[Record]], Observations] | None = None

    def compute(self, records_by_model: RecordsByModel) -> dict[str, Any]:
        values = {model: self._collect_values(records) for model, records in records_by_model.items()}
        models = {model: {key: self._estimate(groups[key]) for key in groups} for model, groups in values.items()}
        return {"models": models} | ({"differences": compare_models(values, self._subtract)} if self.compare else {})

    def _estimate(self, values: Observations) -> Estimate | None:
        return estimate_keyed_mean(values)

    def _subtract(self, first: Mapping[str, Observations], second: Mapping[str, Observations]) -> dict[str, Any]:
        differences = {key: estimate_keyed_difference(values, second.get(key, {})) for key, values in first.items()}
        return {key: estimate for key, estimate in differences.items() if estimate or self.observations}

    def _collect_values(self, records: Sequence[Record]) -> dict[str, Observations]:
        # Resamples depend on the order of the clusters, which must not depend on hosts or on resumption.
        records = sorted(records, key=lambda record: (self._get_cluster(record), record["item"]))
        groups = {self.name: records}
        if self.group_by:
            records = [record for record in records if record.get(self.group_by) is not None]
            groups = {f"{self.name}@{value}": group for value, group in group_by(records, self.group_by).items()}
        if self.observations:
            return {key: self.observations(group) for key, group in groups.items()}
        return {key: values for key, group in groups.items() if (values := self._read_values(group))}

    def _read_values(self, records: Sequence[Record]) -> Observations:
        values: dict[tuple[Any, ...], float] = {}
        for record in records:
            value = self.value(record) if callable(self.value) else record.get(self.value or self.name)
            if not isinstance(value, Mapping):
                value = dict(enumerate(value if isinstance(value, list | tuple) else [value]))
            for unit, entry in value.items():
                if entry is not None:
                    values[self._get_cluster(record), record["item"], unit] = self._to_float(entry)
        return values

    def _get_cluster(self, record: Record) -> tuple[bool, Any]:
        """Return a key that sorts numbers before strings."""
        cluster = record["item"] if record.get(self.cluster_by) is None else record[self.cluster_by]
        return (False, cluster) if isinstance(cluster, int | float) else (True, str(cluster))

    def _to_float(self, value: Any) -> float:
        try:
            return _VERDICT_VALUES[value] if isinstance(value, str) else float(value)
        except (KeyError, TypeError):
            raise GmsaError(f"The metric {self.name!r} needs numbers or verdicts, but got {value!r:.100}.") from None


@dataclass(frozen=True)
class Rate(Mean):
    """A proportion with a 95% Wilson interval. Values must be 0 or 1."""

    def _estimate(self, values: Observations) -> Estimate | None:
        if other := set(values.values()) - {0, 1}:
            raise GmsaError(f"Rate({self.name!r}) needs values of 0 or 1, but got {min(other)}. Use Mean.")
        return estimate_keyed_rate(values)


@dataclass(frozen=True)
class ModelMetrics(MetricSpec):
    """Task-specific metrics of each model.

    Args:
        function: Maps one model's records to a dict, which is merged into `metrics["models"][model]`.
    """

    function: Callable[[Sequence[Record]], Mapping[str, Any]]

    def compute(self, records_by_model: RecordsByModel) -> dict[str, Any]:
        return {"models": {model: self.function(records) for model, records in records_by_model.items()}}


@dataclass(frozen=True)
class CustomMetrics(MetricSpec):
    """Task-specific metrics in any layout.

    Args:
        function: Maps `{model: records}` to a dict, which is merged into the task's metrics.
    """

    function: Callable[[RecordsByModel], Mapping[str, Any]]

    def compute(self, records_by_model: RecordsByModel) -> dict[str, Any]:
        return dict(self.function(records_by_model))


def compute_metrics(specs: Iterable[MetricSpec], records: Iterable[Record]) -> dict[str, Any]:
    """Return a task's entry in metrics.json, from its `specs` and the `records` of all models."""
    records_by_model, metrics = group_by(records, "model"), dict[str, Any]()
    for spec in specs:
        metrics = merge_dicts(metrics, spec.compute(records_by_model))
    return metrics


def group_by(records: Iterable[Record], key: str) -> dict[Any, list[Record]]:
    """Group `records` by the field `key`, in order of first appearance."""
    groups: dict[Any, list[Record]] = {}
    for record in records:
        groups.setdefault(record[key], []).append(record)
    return groups


def compare_models[T, R](values: Mapping[str, T], subtract: Callable[[T, T], R]) -> dict[str, R]:
    """Return `{"b - a": subtract(values[b], values[a])}` for each model `a` and each later model `b`."""
    return {f"{b} - {a}": subtract(values[b], values[a]) for a, b in itertools.combinations(values, 2)}
