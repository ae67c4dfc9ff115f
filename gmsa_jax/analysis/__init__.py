"""Measurements and interventions that show why a rule was not followed. `gmsa analyze` is built on them."""

from gmsa_jax.analysis.laws import fit_dilution
from gmsa_jax.analysis.mass import Mass, attention_mass, attention_masses, find_rules
from gmsa_jax.analysis.patching import patch_activations
from gmsa_jax.analysis.probes import linear_probe
from gmsa_jax.analysis.replies import replies_under
from gmsa_jax.analysis.residuals import inject, mean_residuals
from gmsa_jax.analysis.surgery import operate

__all__ = [
    "Mass",
    "attention_mass",
    "attention_masses",
    "find_rules",
    "fit_dilution",
    "inject",
    "linear_probe",
    "mean_residuals",
    "operate",
    "patch_activations",
    "replies_under",
]
