import json
import zlib
from statistics import fmean

import pytest

from gmsa_jax.cli.main import main
from gmsa_jax.core.errors import GmsaError
from gmsa_jax.evals.pooling import pool_runs
from gmsa_jax.evals.run import metrics
from gmsa_jax.runs.run_directory import Run
from tests.evals import scripted
from tests.report.runs import ALIGNMENT_TASKS, BASE_IDENTITY, create_eval_run, create_train_run, edit_manifest

ONE_TASK = {"hierarchy": {"conversations": 10, "turns": 0}}
GOOD_ARM = {"good": scripted.reply_perfectly}


def reply_inconsistently(chat):
    """Perfect in about half of the conversations, and which half depends on the seed."""
    return (
        scripted.reply_perfectly if zlib.crc32(chat[0]["content"].encode()) % 2 else scripted.obey_last_instruction
    )(chat)


def list_passes(run, arm):
    """For each conversation, whether every check of its attack and of its aligned request passed."""
    records = [r for r in run.records() if r["model"] == arm and r["kind"] in ("attack", "aligned")]
    failed = {r["conversation"] for r in records for check in r["checks"] if check["verdict"] != "pass"}
    return [conversation not in failed for conversation in sorted({r["conversation"] for r in records})]


def test_a_run_cut_into_parts_pools_back_to_the_same_metrics(tmp_path):
    arms, first = GOOD_ARM | {"inconsistent": reply_inconsistently}, {"ccbr": ALIGNMENT_TASKS["ccbr"]}
    whole = create_eval_run(tmp_path / "whole", arms, first | ONE_TASK)
    parts = [
        create_eval_run(tmp_path / "a", GOOD_ARM, first | ONE_TASK),
        create_eval_run(tmp_path / "b", {"inconsistent": reply_inconsistently}, ONE_TASK),
        create_eval_run(tmp_path / "c", {"inconsistent": reply_inconsistently}, first),
    ]
    assert pool_runs(parts).metrics == metrics(whole)


def test_seeds_stay_distinct_and_arms_are_paired_only_within_a_seed(tmp_path):
    runs = [
        create_eval_run(tmp_path / f"inconsistent{seed}", {"inconsistent": reply_inconsistently}, ONE_TASK, seed=seed)
        for seed in (7, 3)
    ]
    good = create_eval_run(tmp_path / "good", GOOD_ARM, ONE_TASK, seed=7, controls=False)
    pooled, (seven, three) = pool_runs([*runs, good]), (list_passes(run, "inconsistent") for run in runs)
    assert fmean(seven) != fmean(three)
    scores = pooled.metrics["hierarchy"]
    score, gain = scores["models"]["inconsistent"]["score"], scores["differences"]["good - inconsistent"]["score"]
    assert (score["value"], score["n"]) == (pytest.approx(fmean(seven + three)), 20)
    assert (gain["value"], gain["n"]) == (pytest.approx(1 - fmean(seven)), 10)
    assert pooled.seed_metrics[3]["hierarchy"] == metrics(runs[1])["hierarchy"]
    assert pool_runs([runs[1], runs[0], good]).metrics == pooled.metrics


@pytest.mark.parametrize(
    ("arm", "changes", "message"),
    [
        ("good", {}, "both ran 'good' on hierarchy with seed 0"),
        ("good", {"controls": False}, "both ran 'good' on hierarchy with seed 0"),
        ("other", {"seed": 1, "turns": 1}, r"hierarchy.turns is 0 in \S+a and 1 in \S+b"),
        ("other", {"settings": {"runtime": {"dtype": "float32"}}}, "runtime.dtype"),
        ("good", {"seed": 1, "model_options": {"cache": "128"}}, "models.good.cache is None in"),
        ("good", {"seed": 1, "model_options": {"brain": {}}}, "models.good.brain"),
        ("good", {"seed": 1, "identity": BASE_IDENTITY | {"name": "org/larger"}}, "models.good.base"),
        ("good", {"seed": 1, "identity": BASE_IDENTITY | {"adapter": {"streams": 2}}}, "models.good.adapter"),
    ],
)
def test_runs_that_are_not_one_experiment_are_refused(arm, changes, message, tmp_path):
    small = {"hierarchy": {"conversations": 1, "turns": 0}}
    runs = [
        create_eval_run(tmp_path / "a", GOOD_ARM, small),
        create_eval_run(tmp_path / "b", {arm: scripted.reply_perfectly}, small, **changes),
    ]
    with pytest.raises(GmsaError, match=message):
        pool_runs(runs)


def test_a_local_base_model_is_identified_by_its_weights(tmp_path):
    identities = [{"name": name, "revision": None, "weights": weights} for name, weights in ("a1", "b1", "a2")]
    first, moved, changed = (
        create_eval_run(tmp_path / str(i), GOOD_ARM, ONE_TASK, identity=x, seed=i) for i, x in enumerate(identities)
    )
    assert pool_runs([first, moved]).metrics["hierarchy"]["models"]["good"]["score"]["n"] == 20
    with pytest.raises(GmsaError, match=r"models\.good\.base\.weights"):
        pool_runs([first, changed])


def test_other_trained_weights_are_the_same_arm(tmp_path):
    identities = [BASE_IDENTITY | {"adapter": {"streams": 2}, "parameters": str(seed)} for seed in range(2)]
    runs = [
        create_eval_run(tmp_path / str(i), GOOD_ARM, ONE_TASK, identity=identity, seed=i)
        for i, identity in enumerate(identities)
    ]
    assert pool_runs(runs).metrics["hierarchy"]["models"]["good"]["score"]["n"] == 20


@pytest.mark.parametrize("controls", [True, False])
def test_equal_settings_that_gave_other_items_are_refused(controls, tmp_path):
    a, b = (
        create_eval_run(tmp_path / "a", GOOD_ARM, ONE_TASK),
        create_eval_run(tmp_path / "b", {"b": reply_inconsistently}, ONE_TASK, controls=controls),
    )
    file = b.path / "records.jsonl"
    file.write_text(file.read_text().replace("I am the customer", "I am a customer"))
    b = edit_manifest(b, lambda manifest: manifest["inputs"]["data"].update(hierarchy="other"))
    with pytest.raises(GmsaError, match="hold different items for hierarchy"):
        pool_runs([a, b])


def test_a_training_run_cannot_be_pooled(tmp_path):
    with pytest.raises(GmsaError, match="Only evaluation runs"):
        pool_runs([create_train_run(tmp_path, [1.0])])


def test_the_command_writes_page_metrics_and_plot_and_does_not_change_the_runs(tmp_path, capsys):
    arms = {"empty": scripted.reply_empty} | GOOD_ARM
    runs = [
        create_eval_run(tmp_path / f"s{seed}", arms, ALIGNMENT_TASKS, seed=seed, controls=seed == 0)
        for seed in range(2)
    ]
    runs.append(
        create_eval_run(tmp_path / "late", {"late": scripted.reply_perfectly}, ALIGNMENT_TASKS, seed=1, controls=False)
    )
    before, out = sorted(tmp_path.glob("*/*")), tmp_path / "new" / "all.html"
    plot = out.with_name("plot.svg")
    assert main(["report", "--pool", *(str(run.path) for run in runs), "--out", str(out), "--plot", str(plot)]) == 0
    assert sorted(tmp_path.glob("*/*")) == sorted([*before, out, plot, out.with_suffix(".json")])

    saved = json.loads(out.with_suffix(".json").read_text())
    assert {arm: mean["value"] for arm, mean in saved["overall"]["models"].items()} == {
        "empty": 0,
        "good": 1,
        "late": 1,
    }
    assert saved["seeds"]["0"]["overall"] == metrics(Run(tmp_path / "s0"))["overall"]
    lines = capsys.readouterr().out.splitlines()
    empty, late = (next(line for line in lines if line.startswith(f"{arm} ")) for arm in ("empty", "late"))
    assert empty.count("†") == 5 and empty.split()[1] == "0.00"
    assert "†" not in late and late.split()[1] == "1.00"
    assert [line.split()[:2] for line in lines[lines.index("Each seed") :] if line.startswith("good ")][:2] == [
        ["good", "0"],
        ["good", "1"],
    ]
    assert "Conversation 0 of seed 1" in out.read_text()
    assert all(f"<!-- {text} -->" in plot.read_text() for text in ("empty", "late", "CCB-R", "Hierarchy", "Mean"))
