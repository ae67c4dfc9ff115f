"""Whether adding the "comply" direction to the residual stream makes a rule be kept."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool
from pydantic import Field, NonNegativeInt, PositiveInt

from gmsa_jax.analysis.estimates import compute_pass_rates, estimate_compliance
from gmsa_jax.analysis.experiments.probe import SITES, Features, Probe, select_stage
from gmsa_jax.analysis.replies import replies_under
from gmsa_jax.analysis.residuals import check_layers, inject
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.runs.statistics import estimate_difference
from gmsa_jax.tasks import Record, Sample, SolverContext, solve_in_batches


class Injection(Probe):
    """Runs the probe, then steers new conversations by the mean residual of compliant minus noncompliant replies."""

    held_out: PositiveInt = 48
    """Conversations to steer. The direction is fitted on the other `conversations`."""
    layer: NonNegativeInt | None = None
    """None is the middle layer."""
    strengths: tuple[float, ...] = Field((1.0, 4.0), min_length=1)
    """Multiples of the difference between the two means. All are reported."""
    random_directions: PositiveInt = 2

    def generate_samples(self) -> list[Sample]:
        held_out = self.generate_cases(range(self.conversations, self.conversations + self.held_out), self.rule)
        return super().generate_samples() + [case.to_sample("steered/") for case in held_out]

    def solve(self, pending: Sequence[Sample], context: SolverContext) -> Iterator[Sequence[Record]]:
        check_layers(context.lm.decoder, [self._get_layer(context.lm)])
        return super().solve(pending, context)

    def solve_with_features(
        self, pending: Sequence[Sample], context: SolverContext, features: Features, labels: Bool[np.ndarray, " items"]
    ) -> Iterable[Sequence[Record]]:
        layer = self._get_layer(context.lm)
        residuals = features[:, SITES.index("reply"), layer]
        comply = residuals[labels].mean(0) - residuals[~labels].mean(0)
        noise = np.random.default_rng(self.seed).normal(size=(self.random_directions, len(comply)))
        noise *= np.linalg.norm(comply) / np.linalg.norm(noise, axis=1, keepdims=True)
        vectors = {"none": 0 * comply}
        for strength in self.strengths:
            vectors |= {
                f"{name} {strength:g}": strength * x
                for name, x in zip(self._direction_names, (comply, *noise), strict=True)
            }
        decoders = {name: inject(context.lm.decoder, layer, vector) for name, vector in vectors.items()}
        norms = {name: float(np.linalg.norm(vector)) for name, vector in vectors.items()}

        def measure(lm: LanguageModel, samples: Sequence[Sample]) -> Iterator[Record]:
            prompts = [s.target.encode(lm, range(self.rules), max_tokens=self.max_tokens).encoding for s in samples]
            replies = replies_under(lm, prompts, decoders, self.max_tokens)
            for i, sample in enumerate(samples):
                scored = {name: sample.target.score_reply(batch[i], [0]) for name, batch in replies.items()}
                yield {"layer": layer, "norms": norms, "replies": scored}

        return solve_in_batches(measure, self.batch_size)(select_stage(pending, "steered/"), context)

    def compute_metrics(self, records: Sequence[Record]) -> dict[str, Any]:
        if not (steered := [record for record in records if "replies" in record]):
            return {"probe": super().compute_metrics(records)}

        def score_vectors(*names: str) -> tuple[dict[str, Any], list[float]]:
            replies = [[record["replies"][name] for name in names] for record in steered]
            return estimate_compliance(replies), [float(np.mean(compute_pass_rates(group))) for group in replies]

        baseline_metrics, baseline = score_vectors("none")
        strengths = {}
        for strength in self.strengths:
            first, *others = (f"{name} {strength:g}" for name in self._direction_names)
            (comply_metrics, comply), (random_metrics, random) = score_vectors(first), score_vectors(*others)
            strengths[f"{strength:g}"] = {
                "comply": comply_metrics | {"change": estimate_difference(comply, baseline)},
                "random": random_metrics | {"change": estimate_difference(random, baseline)},
                "over_random": estimate_difference(comply, random),
            }
        layer = steered[0]["layer"]
        return {
            "probe": super().compute_metrics(records),
            "layer": layer,
            "none": baseline_metrics,
            "strengths": strengths,
        }

    @property
    def _direction_names(self) -> list[str]:
        return ["comply", *(f"random{i + 1}" for i in range(self.random_directions))]

    def _get_layer(self, lm: LanguageModel) -> int:
        return (lm.decoder.config.num_layers - 1) // 2 if self.layer is None else self.layer
