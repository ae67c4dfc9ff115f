import numpy as np
import pytest

from gmsa_jax import GmsaError
from gmsa_jax.analysis import linear_probe
from gmsa_jax.analysis.probes import score_majority_baseline


def test_probe_recovers_a_known_direction_in_its_layer_only():
    rng = np.random.default_rng(0)
    labels, direction = rng.random(300) < 0.6, np.linalg.qr(rng.normal(size=(32, 1)))[0][:, 0]
    features = rng.normal(size=(300, 2, 32)) + 50
    features[:, 1] += 4 * labels[:, None] * direction
    result = linear_probe(features, labels, range(300))
    assert result.direction[1] @ direction > 0.9
    assert result.correct[:, 1].mean() > 0.95
    assert result.correct[:, 0].mean() < 0.62 and result.shuffled.mean() < 0.62
    assert result.majority.mean() == labels.mean()


def test_conversation_identity_does_not_leak_between_folds():
    rng, conversation = np.random.default_rng(0), np.arange(240) // 4
    features, labels = rng.normal(size=(60, 1, 128))[conversation], (rng.random(60) < 0.5)[conversation]
    assert linear_probe(features, labels, range(240)).correct.mean() > 0.95
    assert linear_probe(features, labels, conversation).correct.mean() < 0.65


def test_majority_by_group_explains_labels_that_only_follow_the_group():
    groups = np.arange(30) % 2
    assert score_majority_baseline(groups == 0, np.arange(30) % 5, groups).all()


@pytest.mark.parametrize(
    ("labels", "conversations", "message"),
    [
        ([1] * 6, range(6), r"All 6 labels are of one class \(kept\)"),
        ([0] * 6, range(6), r"one class \(broken\)"),
        ([0, 1] * 3, [0, 0, 0, 1, 1, 1], "number of conversations, 2, not 5"),
        ([0, 1], range(6), "a label and a conversation per item"),
    ],
)
def test_labels_that_cannot_be_probed_are_an_error(labels, conversations, message):
    with pytest.raises(GmsaError, match=message):
        linear_probe(np.zeros((6, 1, 3)), labels, conversations)
