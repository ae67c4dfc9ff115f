"""Run mechanism experiments on a model. The same command resumes an interrupted run."""

import argparse

from gmsa_jax.analysis.run import AnalysisConfig, analyze
from gmsa_jax.cli.arguments import add_config_arguments, load_config
from gmsa_jax.report.page import write_report

add_arguments = add_config_arguments


def main(arguments: argparse.Namespace) -> None:
    print(write_report(analyze(load_config(AnalysisConfig, arguments))))
