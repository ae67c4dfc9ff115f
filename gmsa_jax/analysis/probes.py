"""Linear probes, scored on conversations that they were not fitted on."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from gmsa_jax.core.errors import GmsaError


class ProbeResult(NamedTuple):
    """Held-out predictions of a linear probe, and its controls."""

    correct: Bool[np.ndarray, "items layers"]
    """Whether the probe that was fitted without an item's conversation predicts its label."""
    shuffled: Float[np.ndarray, "items layers"]
    """The same after the labels are permuted, averaged over the permutations."""
    majority: Bool[np.ndarray, " items"]
    """Whether the item has the majority label."""
    direction: Float[np.ndarray, "layers width"]
    """The unit normal of the probe fitted on all items. It points to the label True."""


def linear_probe(
    features: Float[np.ndarray, "items layers width"],
    labels: ArrayLike,
    conversations: Sequence[Hashable],
    folds: int = 5,
    shuffles: int = 10,
    penalty: float = 1.0,
    seed: int = 0,
) -> ProbeResult:
    """Cross-validate a ridge classifier at each layer, on standardised features.

    Args:
        features: The residual vector of each item at each layer.
        labels: A bool for each item.
        conversations: Each item's conversation. A conversation is never split between folds.
        folds: The number of folds.
        shuffles: The number of label permutations in the control.
        penalty: The ridge penalty, per feature.
        seed: Seeds the folds and the permutations.
    """
    true_labels, rng = np.asarray(labels, bool), np.random.default_rng(seed)
    if np.ndim(features) != 3 or not len(features) == len(true_labels) == len(conversations):
        raise GmsaError("A probe takes features [items, layers, width], and a label and a conversation per item.")
    check_classes(true_labels)
    fold = assign_folds(conversations, folds, seed)
    targets = np.stack([true_labels, *(rng.permutation(true_labels) for _ in range(shuffles))], axis=1)
    correct = np.zeros((*features.shape[:2], 1 + shuffles), bool)
    directions = []
    for layer in range(features.shape[1]):
        x = features[:, layer].astype(float)
        for held_out in (fold == f for f in range(folds)):
            weights, bias = _fit_ridge(x[~held_out], targets[~held_out], penalty)
            correct[held_out, layer] = (x[held_out] @ weights + bias > 0.5) == targets[held_out]
        normal = _fit_ridge(x, targets[:, :1], penalty)[0][:, 0]
        directions.append(normal / (np.linalg.norm(normal) or 1))
    # Not cross-validated: on balanced labels, a held-out majority would fall below chance.
    majority = true_labels == (true_labels.mean() > 0.5)
    return ProbeResult(correct[..., 0], correct[..., 1:].mean(-1), majority, np.stack(directions))


def check_classes(labels: Bool[np.ndarray, " items"]) -> None:
    if labels.all() or not labels.any():
        raise GmsaError(
            f"All {len(labels)} labels are of one class ({'kept' if labels.any() else 'broken'}), so no classifier can "
            "be fitted. Choose rules, a load or a model with which some replies keep the rule and some break it."
        )


def assign_folds(conversations: Sequence[Hashable], folds: int, seed: int) -> np.ndarray:
    """Return each item's fold. A conversation is never split."""
    names = list(dict.fromkeys(conversations))
    if not 2 <= folds <= len(names):
        raise GmsaError(f"folds must be from 2 to the number of conversations, {len(names)}, not {folds}.")
    fold = dict(zip(names, np.random.default_rng(seed).permutation(len(names)) % folds, strict=True))
    return np.array([fold[name] for name in conversations])


def score_majority_baseline(
    labels: Bool[np.ndarray, " items"], fold: np.ndarray, groups: Sequence[Hashable]
) -> Bool[np.ndarray, " items"]:
    """Return whether each label equals the majority label of its group in the other folds, or of all groups there."""
    predictions = []
    for item_fold, item_group in zip(fold, groups, strict=True):
        others = fold != item_fold
        same_group = others & np.array([group == item_group for group in groups])
        predictions.append(labels[same_group if same_group.any() else others].mean() > 0.5)
    return np.array(predictions) == labels


def _fit_ridge(x: np.ndarray, y: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Weights and biases for each column of y, solved in the dual: there are fewer items than features."""
    mean, stddev = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    z = (x - mean) / stddev
    dual = np.linalg.solve(z @ z.T + penalty * x.shape[1] * np.eye(len(z)), y - y.mean(0))
    weights = z.T @ dual / stddev[:, None]
    return weights, y.mean(0) - mean @ weights
