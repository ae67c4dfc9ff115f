"""The `CONFIG.yaml [key=value ...]` arguments of several commands."""

import argparse
import os
from collections.abc import Mapping
from typing import Any

from gmsa_jax.core.config import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="[CONFIG.yaml] key=value",
        help="a config file, then settings that override it, such as out=DIR for the run directory",
    )


def load_config[C: Config](
    config_class: type[C], arguments: argparse.Namespace, base: Mapping[str, Any] | None = None
) -> C:
    """Load the config that `arguments` give. `base` holds the values of flags, which override the file's."""
    settings = arguments.settings
    has_file = settings and ("=" not in settings[0] or os.path.isfile(settings[0]))
    return config_class.load(settings[0], settings[1:], base) if has_file else config_class.load(None, settings, base)
