"""Estimate a training job's memory per chip, communication and step time. Needs no accelerator and no weights.

Exits with 1 if the job does not fit.
"""

import argparse
import math

import jax

from gmsa_jax.cli.arguments import add_config_arguments, load_config
from gmsa_jax.train.chips import CHIPS
from gmsa_jax.train.config import TrainConfig
from gmsa_jax.train.plan import LARGE_ARRAY_BYTES, USABLE_MEMORY_FRACTION, Plan, create_plan

add_arguments = add_config_arguments


def main(arguments: argparse.Namespace) -> int:
    config = load_config(TrainConfig, arguments)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(config.plan.chips, jax.config.values["jax_num_cpu_devices"]))
    plan = create_plan(config)
    print(format_plan(plan))
    return 0 if plan.overrides == {} else 1


def format_plan(plan: Plan) -> str:
    """Return the terminal output for `plan`."""
    config, chip, step_seconds = plan.config, CHIPS[plan.config.plan.chip], max(plan.seconds.values())
    mesh = " ".join(f"{axis}={size}" for axis, size in plan.mesh.items())
    replicated = ", ".join(str(list(shape)) for shape in plan.replicated_shapes) or "none"
    memory = plan.memory | {"total": sum(plan.memory.values()), "usable": USABLE_MEMORY_FRACTION * chip.memory}
    lines = [
        f"{config.model} on {config.plan.chips} × {config.plan.chip} ({mesh}), {plan.token_count:,} tokens per step",
        f"The step lowers for {chip.platform} with {plan.attention} attention: "
        f"{plan.kernel_call_count or 'no'} Pallas kernel calls.",
        "All figures below are estimates. Nothing was run.",
        *_format_table("Memory per chip", memory, "GiB", 2**30),
        f"  Fully replicated arrays over {LARGE_ARRAY_BYTES >> 20} MiB: {replicated}",
        f"  Largest array on a chip: {list(plan.largest_shape)}, {math.prod(plan.largest_shape):,} elements",
        *_format_table("Sent per chip and step", plan.sent_bytes, "GiB", 2**30),
        *_format_table("Roofline of a step", plan.seconds, "s"),
        f"  At best {step_seconds:.2f} s per step, {plan.token_count / step_seconds:,.0f} tokens/s, and "
        f"{step_seconds * config.optimizer.steps / 60:,.0f} minutes for {config.optimizer.steps:,} steps.",
        "",
        _format_verdict(plan),
    ]
    return "\n".join(lines)


def _format_verdict(plan: Plan) -> str:
    if plan.overrides is None:
        advice = "Use more chips or larger ones, or lower data.length" + ", or train a LoRA" * plan.config.adapter.full
        return f"It will not fit on these chips. {advice}."
    if plan.overrides:
        settings = " ".join(f"{key}={value}" for key, value in plan.overrides.items())
        return f"It will not fit. It should with these settings, which compute the same step: {settings}"
    return "It should fit."


def _format_table(title: str, values: dict[str, float], unit: str, unit_size: int = 1) -> list[str]:
    rows = [f"  {name:<42}{value / unit_size:>10.2f} {unit}" for name, value in values.items()]
    return ["", title, *(rows or ["  nothing"])]
