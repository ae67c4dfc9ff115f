"""The report on a training run."""

from gmsa_jax.report import plots
from gmsa_jax.report.blocks import Section, Table, format_interval
from gmsa_jax.runs.run_directory import Run
from gmsa_jax.train.metrics import compute_metrics, read_step_records


def build_sections(run: Run) -> list[Section]:
    """Return the summary table, the loss curves and the gate mass by layer of `run`."""
    records, summary = read_step_records(run), compute_metrics(run)
    rows = [
        ["training loss", format_interval(summary["loss"], 3)],
        ["KL to the base", format_interval(summary["kl"], 3)],
        ["tokens per second", format_interval(summary["tokens_per_second"], 0)],
    ]
    rows += [["MFU", format_interval(summary["mfu"], 3)]] if "mfu" in summary else []
    rows += [[f"held-out {name}, last measured", f"{x:.3f}"] for name, x in summary.get("validation", {}).items()]
    curves = {name: [(record["step"], record[name]) for record in records] for name in ("loss", "kl")}
    if held_out := [(record["step"], record["validation"]["loss"]) for record in records if "validation" in record]:
        curves["held-out loss"] = held_out
    text = f"Means over the last tenth of {summary['steps']} steps, on training data."
    figures = [plots.plot_lines(curves, "step", "nats")]
    if masses := {stream: list(enumerate(mass)) for stream, mass in summary.get("gate_mass", {}).items()}:
        figures.append(plots.plot_lines(masses, "layer", "share of attention"))
    return [Section("Training", text, Table(["", "mean"], rows), figures, in_terminal=True)]
