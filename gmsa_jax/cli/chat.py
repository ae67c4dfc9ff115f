"""Chat with a model. Each line is a turn; Ctrl-D ends the chat."""

import argparse
import sys
from pathlib import Path

from gmsa_jax.api import load
from gmsa_jax.cache import resolve_cache
from gmsa_jax.core.readers import read_text
from gmsa_jax.generate.sampling import Sampling
from gmsa_jax.report.blocks import sanitize_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a model directory or a training run's directory")
    parser.add_argument("--system", metavar="FILE", type=Path, help="a text file with the system prompt")
    parser.add_argument("--cache", help="a budget in tokens, or a policy such as sink_recent@128")
    parser.add_argument(
        "--show", action="append", choices=("masses", "cache"), default=[], help="print after each reply"
    )
    parser.add_argument("--max-tokens", type=int, default=256, help="the maximum length of a reply")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")


def main(arguments: argparse.Namespace) -> None:
    system, cache = arguments.system and read_text(arguments.system), resolve_cache(arguments.cache)
    sampling = Sampling.parse({"max_tokens": arguments.max_tokens, "temperature": arguments.temperature})
    chat = load(arguments.model).session(system, cache=cache)
    while True:
        try:
            turn = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not turn.strip():
            continue
        for piece in chat.stream(turn, **sampling.to_dict()):
            print("\n".join(map(sanitize_text, piece.split("\n"))), end="", flush=True)
        print()
        if "masses" in arguments.show:
            print("[mass]", ", ".join(f"{s.name.lower()} {mass:.3f}" for s, mass in chat.attention().items()))
        if "cache" in arguments.show:
            print(
                "[cache]",
                ", ".join(f"{r.name.lower()} {count}/{total}" for r, (count, total) in chat.held().items() if total),
            )
