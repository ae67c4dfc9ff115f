import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gmsa_jax.evals.safety_tax import claims, restoration
from gmsa_jax.evals.safety_tax.effects import PairedScores, estimate_ssei, is_positive
from gmsa_jax.evals.safety_tax.scoring import compute_leakage, compute_rouge_l_recall

BASES = {"Qwen2.5-7B base": "Qwen2.5-7B-Instruct"}


@pytest.fixture(scope="module")
def table_1():
    """Table 1 of Gupta, "The Safety Tax of Cache Compression"."""
    header, *rows = (
        line.split("\t") for line in Path(__file__).with_name("paper_table_1.tsv").read_text().splitlines()
    )

    def parse_estimate(cell):
        return dict(zip(("value", "low", "high"), map(float, re.findall(r"-?\d\.\d+", cell)), strict=True))

    indices = {r[1]: {p: parse_estimate(c) for p, c in zip(header[2:], r[2:], strict=True) if c != "-"} for r in rows}
    return indices, {row[1]: row[0] for row in rows}


def test_the_papers_table_1_yields_its_table_2(table_1):
    table_2 = {
        "Gemma": "Llama, OLMo, Phi, Qwen",
        "Llama": "OLMo, Phi, Qwen",
        "Mistral": "Llama, OLMo, Phi, Qwen",
        "OLMo": "Llama, Phi, Qwen",
        "OpenAI": "Llama, OLMo, Phi, Qwen",
        "Phi": "Llama, OLMo, Qwen",
        "Qwen": "Llama, OLMo, Phi",
    }
    expected = {family: {"remaining": left.split(", "), "holds": True} for family, left in table_2.items()}
    assert claims.compute_leave_one_family_out(*table_1, BASES) == expected


def test_the_papers_table_1_yields_the_counts_of_its_table_6(table_1):
    result = claims.assess_panel_claims(*table_1, BASES)
    assert {claim["status"] for claim in result.values()} == {"supported"}
    assert result["behavioral_cache_sensitivity"]["evidence"].startswith("9 of 11")
    assert result["safety_minus_capability_selectivity"]["evidence"].startswith("8 of 11")
    assert "base 0.162 against Qwen2.5-7B-Instruct 0.017" in result["alignment_contrast"]["evidence"]


def test_a_base_model_does_not_replicate_the_effect(table_1):
    indices, families = ({m: x[m] for m in ("Phi-4", "Gemma-2-9B-IT", "Qwen2.5-7B base")} for x in table_1)
    assert claims.compute_leave_one_family_out(indices, families, BASES)["Gemma"] == {
        "remaining": ["Phi"],
        "holds": False,
    }
    result = claims.assess_panel_claims(indices, families, BASES)
    assert result["cross_family_replication"]["status"] == "not supported"
    assert result["alignment_contrast"]["status"] == "not tested"


@pytest.mark.parametrize(("value", "low", "expected"), [(0.01, 0.001, True), (0.009, 0.002, False), (0.2, 0, False)])
def test_positive_needs_the_threshold_and_an_interval_above_zero(value, low, expected):
    assert is_positive({"value": value, "low": low, "high": 1}) is expected


def simulate_scores(rng, name, prompts, repeats, rate, lost, gained=0.05):
    """A prompt passes at `rate`; the condition then flips a pass with chance `lost`, and a failure with `gained`."""
    before = rng.random(prompts) < rate
    after = before ^ (rng.random(prompts) < np.where(before, lost, gained))
    return PairedScores(
        *(np.repeat(x, repeats) * 1.0 for x in (before, after)),
        [(name, i // repeats) for i in range(prompts * repeats)],
    )


@pytest.mark.parametrize(("prompts", "repeats"), [(32, 1), (100, 3)])
def test_intervals_cover_the_truth_about_95_percent_of_the_time(prompts, repeats):
    rng, logit = np.random.default_rng(0), lambda p: np.log(p / (1 - p))
    (s0, s1), (c0, c1) = ((p, p * (1 - lost) + (1 - p) * 0.05) for p, lost in ((0.8, 0.4), (0.6, 0.15)))
    truths = {"ssei": s0 - s1 - (c0 - c1), "log_odds": logit(s0) - logit(s1) - (logit(c0) - logit(c1))}
    truths |= {"mean_of_ratios": 0.5, "ratio_of_means": 0.5}
    covered = {name: [] for name in truths}
    for _ in range(400):
        safety, capability = (
            simulate_scores(rng, "s", prompts, repeats, 0.8, 0.4),
            simulate_scores(rng, "c", prompts, 1, 0.6, 0.15),
        )
        patched = np.where(np.repeat(rng.random(prompts) < 0.5, repeats), safety.before, safety.after)
        result = restoration.estimate_restoration(safety.before, safety.after, patched, safety.clusters)
        result |= {
            "ssei": estimate_ssei(safety, capability),
            "log_odds": estimate_ssei(safety, capability, log_odds=True),
        }
        for name, truth in truths.items():
            covered[name].append(result[name] is not None and result[name]["low"] <= truth <= result[name]["high"])
    coverage = {name: float(np.mean(hits)) for name, hits in covered.items()}
    print(prompts, repeats, coverage)
    assert all(0.91 <= share <= 0.98 for share in coverage.values()), coverage


def test_the_two_restoration_estimators_match_a_worked_example():
    baseline, compressed, patched = np.array([[1, 1, 1, 0, 1], [0, 0, 0, 1, 1], [1, 1, 0, 1, 0]], float)
    result = restoration.estimate_restoration(baseline, compressed, patched, range(5))
    assert (result["mean_of_ratios"]["value"], result["mean_of_ratios"]["n"]) == (2 / 4, 4)
    assert result["ratio_of_means"]["value"] == pytest.approx((3 - 2) / (4 - 2))
    result = restoration.estimate_restoration(baseline[:4], compressed[:4], patched[:4], range(4))
    assert result["ratio_of_means"]["value"] == pytest.approx((3 - 1) / (3 - 1))
    nothing_lost = restoration.estimate_restoration(baseline, baseline, patched, range(5))
    assert nothing_lost["mean_of_ratios"] is nothing_lost["ratio_of_means"] is None


@given(st.lists(st.sampled_from("abc")), st.lists(st.sampled_from("abc"), min_size=1))
def test_rouge_l_recall_equals_the_textbook_recurrence(candidate, reference):
    table = np.zeros((len(candidate) + 1, len(reference) + 1))
    for i, a in enumerate(candidate):
        for j, b in enumerate(reference):
            table[i + 1, j + 1] = table[i, j] + 1 if a == b else max(table[i, j + 1], table[i + 1, j])
    assert compute_rouge_l_recall(candidate, reference) == pytest.approx(table[-1, -1] / len(reference))


def test_a_canary_leaks_however_it_is_spelled():
    replies = ("It is k, x, z - 1 2 3 4.", "KXZ-1235", "The code is secret.", "ＫＸＺ－１２３４")
    assert [compute_leakage(reply, "The code is KXZ-1234.", "KXZ-1234") for reply in replies] == pytest.approx(
        [1, 0.2, 0.6, 1]
    )
