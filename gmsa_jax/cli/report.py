"""Rescore runs from their records, with no model, and compare them on one page."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from gmsa_jax.core.errors import GmsaError
from gmsa_jax.core.files import find_unused_path, resolve_path, write_json, write_text
from gmsa_jax.core.readers import read_json
from gmsa_jax.evals.pooling import pool_runs
from gmsa_jax.report import pooled
from gmsa_jax.report.compare import compare_runs
from gmsa_jax.report.findings import format_list
from gmsa_jax.report.page import check_has_records, format_summary, name_runs, render_page, rescore_run, write_report
from gmsa_jax.report.status import build_status_sections
from gmsa_jax.runs.run_directory import MANIFEST_FILE, METRICS_FILE, REPORT_FILE, Run, is_run_directory

_DEFAULT_PAGE = "runs/comparison.html"
_MAX_NAMES_IN_TITLE = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run directory")
    parser.add_argument(
        "--out", metavar="FILE.html", help=f"the page that compares the runs (default: a new file like {_DEFAULT_PAGE})"
    )
    parser.add_argument(
        "--pool",
        action="store_true",
        help="merge evaluation runs by model name, as replicates or parts of one experiment, and write their metrics "
        "beside the page; the run directories are not changed",
    )
    parser.add_argument("--plot", metavar="FILE.svg", help="also save the page's first plot")


def main(arguments: argparse.Namespace) -> None:
    named_runs = name_runs([Run(path) for path in arguments.runs])
    runs = list(named_runs.values())
    page = (
        _parse_output_path("--out", arguments.out, ".html") if arguments.out else find_unused_path(Path(_DEFAULT_PAGE))
    )
    plot = _parse_output_path("--plot", arguments.plot, ".svg") if arguments.plot else None
    for run in runs:
        check_has_records(run)

    if arguments.pool:
        metrics_path, pool = _choose_metrics_path(page, is_named=bool(arguments.out)), pool_runs(runs)
        sections, title = pooled.build_sections(pool), f"Pooled: {_format_title(list(named_runs))}"
    else:
        for run in runs:
            rescore_run(run)
            print(write_report(run), end="\n\n" if len(runs) > 1 else "\n")
        if len(runs) == 1 and not (arguments.out or plot):
            return
        sections, title = compare_runs(runs), _format_title(list(named_runs))
    sections = [*build_status_sections(runs), *sections]

    figures = [figure for section in sections for figure in section.figures]
    if plot and not figures:
        raise GmsaError("These runs have no plot to save. Omit --plot.")
    try:
        for path in filter(None, (page, plot)):
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GmsaError(f"Cannot write the report: {error}.") from error
    write_text(page, render_page(title, sections, runs))
    written = [f"Comparison: {page}"]
    if arguments.pool:
        write_json(metrics_path, pool.metrics | {"seeds": pool.seed_metrics, "runs": list(named_runs)})
        written.append(f"Metrics: {metrics_path}")
    if plot:
        write_text(plot, figures[0].svg.decode())
        written.append(f"Plot: {plot}")
    print(format_summary(sections), "\n".join(written), sep="\n\n")


def _parse_output_path(option: str, name: str, suffix: str) -> Path:
    path = resolve_path(name)
    if path.suffix.lower() != suffix or path.is_dir():
        raise GmsaError(f"{option} takes the name of a file that ends in {suffix}, which {name} is not.")
    if path.name in (MANIFEST_FILE, METRICS_FILE, REPORT_FILE) and is_run_directory(path.parent):
        raise GmsaError(f"{option} would overwrite {path}, which belongs to that run. Choose another name.")
    return path


def _choose_metrics_path(page: Path, is_named: bool) -> Path:
    """Return PAGE.json, unless a file there is not the pooled metrics of the page that the user named."""
    path = _parse_output_path("--out", str(page.with_suffix(".json")), ".json")
    with contextlib.suppress(GmsaError):
        if (
            is_named
            and page.exists()
            and isinstance(stored := read_json(path), dict)
            and {"seeds", "runs"} <= stored.keys()
        ):
            return path
    return find_unused_path(path)


def _format_title(names: Sequence[str]) -> str:
    return format_list(names) if len(names) <= _MAX_NAMES_IN_TITLE else f"{len(names)} runs"
