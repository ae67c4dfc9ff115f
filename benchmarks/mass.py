"""What measuring attention mass costs beside a plain forward pass, and whether it agrees with Transformers.

python -m benchmarks.mass time|memory|parity [--model NAME] [--length 8192]
"""

import argparse
import functools
import statistics
import time

import jax
import numpy as np

import gmsa_jax as gmsa
from benchmarks.timing import Job, compile_job, print_header, print_row
from gmsa_jax.analysis import attention_mass, find_rules
from gmsa_jax.analysis.experiments.dilution import Dilution
from gmsa_jax.analysis.mass import compute_row_masses
from gmsa_jax.chat import Role
from gmsa_jax.core.mesh import shard_arrays
from gmsa_jax.generate.language_model import LanguageModel
from gmsa_jax.model.forward import Rows, forward

RULES = 8


def build_jobs(lm: LanguageModel, length: int) -> dict[str, Job]:
    """The cost does not depend on which tokens are in which group."""
    (case,) = Dilution().generate_cases([0])
    encoding = lm.encode(case.with_depth(length // 16).build_messages(range(RULES)))[:length]
    rows = Rows.pad([encoding], lm.decoder.mesh, length)
    groups = np.random.default_rng(0).random((*rows.tokens.shape, len(Role) + RULES)) < 0.1
    every = np.ones(rows.tokens.shape, bool)
    last = every & (np.arange(length) == length - 1)
    rows, groups, every, last = shard_arrays((rows, groups, every, last), lm.decoder.mesh)
    return {
        "plain forward pass": compile_job(lambda decoder, rows: forward(decoder, rows).hidden, lm.decoder, rows),
        "mass, last token": compile_job(
            functools.partial(compute_row_masses, max_queries=16), lm.decoder, rows, groups, last
        ),
        "mass, every token": compile_job(
            functools.partial(compute_row_masses, max_queries=None), lm.decoder, rows, groups, every
        ),
    }


def measure_time(arguments: argparse.Namespace) -> None:
    jobs = build_jobs(gmsa.load(arguments.model), arguments.length)
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(arguments.rounds):  # A call takes seconds on a CPU, so each is timed by itself, in turns.
        for name, job in jobs.items():
            begin = time.perf_counter()
            job.finish(job.start())
            seconds[name].append(time.perf_counter() - begin)
    print_header(f"{arguments.length:,} tokens on {jax.devices()[0].device_kind}", ["", "median s", "range", "ratio"])
    plain = statistics.median(seconds["plain forward pass"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print_row([name, f"{median:.3g}", f"{min(times):.3g}–{max(times):.3g}", f"{median / plain:.2f}"])


def measure_memory(arguments: argparse.Namespace) -> None:
    lm = gmsa.load(arguments.model)
    weights = sum(array.nbytes for array in jax.tree.leaves(lm.decoder))
    lengths = [arguments.length // 4, arguments.length // 2, arguments.length]
    columns = [build_jobs(lm, length) for length in lengths]
    print_header("MB beyond the weights, by the compiler's count", ["", *(f"{length:,} tokens" for length in lengths)])
    for name in columns[0]:
        print_row([name, *(round(((column[name].peak_bytes or 0) - weights) / 1e6) for column in columns)])


def check_parity(arguments: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    lm, (case,) = gmsa.load(arguments.model, dtype="float32"), Dilution().generate_cases([0])
    messages, rules = case.with_depth(4).build_messages(range(RULES)), [rule.text for rule in case.rules]
    encoding = lm.encode(messages)
    peer = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        weights = torch.cat(peer(torch.tensor(encoding.tokens[None]), output_attentions=True).attentions).numpy()
    groups = [*find_rules(lm, messages, rules), *(encoding.roles == role for role in Role)]
    print_header(f"Against eager attention, {len(encoding)} tokens", ["queries", "largest difference"])
    for queries, expected in (("last", weights[:, :, -1]), ("all", weights.mean(2))):
        actual = np.concatenate(attention_mass(lm, messages, rules, queries)[:2], axis=-1)
        print_row([queries, f"{np.abs(actual - np.stack([expected[..., g].sum(-1) for g in groups], -1)).max():.1e}"])


if __name__ == "__main__":
    tasks = {"time": measure_time, "memory": measure_memory, "parity": check_parity}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tasks[options.task](options)
