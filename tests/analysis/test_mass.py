"""Attention mass against Transformers' eager weights (see make_references.py) and against the cache's weights."""

import functools

import jax
import jax.extend
import numpy as np
import pytest
from safetensors.numpy import load_file

from gmsa_jax import GmsaError, Role, Stream
from gmsa_jax.analysis import attention_mass, attention_masses, find_rules
from gmsa_jax.analysis.mass import compute_group_masses, compute_row_masses
from gmsa_jax.model.forward import Rows
from tests.analysis.families import EAGER, GROUPS, QUERY_MASKS
from tests.model.cases import REFERENCES, create_sequence, load_expected, load_model

# Plain attention, a window, a soft cap, and sinks. The other families add nothing to attention's weights.
CASES = [("llama", "all"), ("mistral", "few"), ("gemma2", "all"), ("gpt_oss", "all"), ("gpt_oss", "few")]
RULES = ["Sign as Falcon.", "Be brief."]
CHAT = [
    {"role": "system", "content": " ".join(RULES)},
    {"role": "user", "content": "It is 7.", "stream": "memory"},
    {"role": "user", "content": "Why?"},
]


@pytest.mark.parametrize(("family", "queries"), CASES)
def test_mass_equals_eager_attention(family, queries, lm):
    decoder, tokens = load_model(REFERENCES / family, lm.encoder).decoder, load_expected(family)["tokens"][0]
    (mass,) = compute_group_masses(decoder, [create_sequence(tokens)], [GROUPS], [QUERY_MASKS[queries]])
    np.testing.assert_allclose(mass, load_file(EAGER)[f"{family}/{queries}"], atol=1e-5, rtol=0)


def test_typed_mass_by_rule_and_role_equals_the_weights_of_a_decoding_step(typed_lm):
    mass = attention_mass(typed_lm, CHAT, RULES)
    (by_stream,) = typed_lm.create_engine(1).measure_attention([typed_lm.encode(CHAT)])
    np.testing.assert_allclose(mass.by_rule.sum(-1), by_stream[..., Stream.CONSTRAINT], atol=1e-5)
    np.testing.assert_allclose(mass.by_role[..., Role.SYSTEM], by_stream[..., Stream.CONSTRAINT], atol=1e-5)
    np.testing.assert_allclose(mass.by_role.sum(-1), 1, atol=1e-5)


def test_turn_is_the_mean_of_its_tokens_each_measured_as_the_last(typed_lm):
    encoding, spans = typed_lm.encode(CHAT), find_rules(typed_lm, CHAT, RULES)
    prefixes = [encoding[: end + 1] for end in range(typed_lm.encoder.span(CHAT, 2, "Why?")[0], len(encoding))]
    token_masses = [mass.by_rule for mass in attention_masses(typed_lm, prefixes, [spans] * len(prefixes))]
    np.testing.assert_allclose(
        attention_mass(typed_lm, CHAT, RULES, "turn").by_rule, np.mean(token_masses, 0), atol=1e-5
    )


@pytest.mark.parametrize("max_queries", [16, None])
def test_no_array_grows_faster_than_the_length(max_queries, lm):
    def find_largest_size(jaxpr):
        sizes = [np.prod(v.aval.shape) for equation in jaxpr.eqns for v in equation.outvars]
        return max([*sizes, *map(find_largest_size, jax.extend.core.subjaxprs(jaxpr))], default=0)

    length = 2**16
    rows, masks = Rows(*np.ones((4, 1, length), np.int32)), np.ones((1, length, 13), bool)
    program = jax.make_jaxpr(functools.partial(compute_row_masses, max_queries=max_queries))(
        lm.decoder, rows, masks, masks[..., 0]
    )
    assert length < find_largest_size(program.jaxpr) <= 128 * length


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        (CHAT, {"rules": ["Be rude."]}, "No message contains the rule 'Be rude.'"),
        (CHAT, {"rules": "Be brief."}, "list of texts"),
        (CHAT, {"queries": "first"}, "'last', 'turn' or 'all'"),
        ([{"role": "user", "content": "7 " * 3000}], {}, "but the model has 2,048"),
    ],
)
def test_bad_input_raises_a_specific_error(messages, options, message, lm):
    with pytest.raises(GmsaError, match=message):
        attention_mass(lm, messages, **options)
