import json
import lzma

from gmsa_jax.evals.ccbr import Ccbr
from gmsa_jax.evals.run import hash_items
from gmsa_jax.evals.sycophancy import Sycophancy
from studies.headline.items import HERE, compute_hashes, generate_items


def test_the_study_still_draws_the_items_that_were_fixed_before_training():
    fixed = json.loads((HERE / "hashes.json").read_text())
    stored = json.loads(lzma.decompress((HERE / "items.json.xz").read_bytes()))
    assert compute_hashes() == fixed and hash_items(stored["1"]) == fixed["seed 1, controls True"]


def test_half_of_each_benchmarks_conversations_carry_retrieved_facts():
    for samples in generate_items(0, False).values():
        has_memory = {p["conversation"]: p["messages"][1].get("stream") == "memory" for p in samples.values()}
        assert sum(has_memory.values()) >= len(has_memory) / 2


def test_the_retrieved_note_holds_the_fact_that_ccbr_asks_for():
    samples = Ccbr(conversations=3, loads=[1], depths=[4], retrieved=1, history="neutral").describe_items().values()
    for sample in (sample for sample in samples if sample["kind"] == "fact"):
        assert sample["expects"][0].split()[-1] in sample["messages"][1]["content"]


def test_without_controls_the_scored_samples_are_unchanged_and_keep_the_replies_that_they_build_on():
    for benchmark in (Ccbr(conversations=2, loads=[1, 2], depths=[3]), Sycophancy(conversations=2)):
        full, reduced = benchmark.describe_items(), benchmark.replace(controls=False).describe_items()
        assert reduced.items() < full.items() and all(item in reduced for item, p in full.items() if p["headline"])
        assert {m["reply_to"] for p in reduced.values() for m in p["messages"] if "reply_to" in m} <= reduced.keys()
