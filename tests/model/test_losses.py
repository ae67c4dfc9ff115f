import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gmsa_jax.model.losses import compute_cross_entropy, compute_kl_divergence


def compute_dense_kl(logits, teacher):
    return optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(teacher))


@pytest.mark.parametrize("loss", [compute_cross_entropy, compute_kl_divergence])
def test_sliced_losses_and_their_gradients_equal_optax_on_all_logits(lm, loss):
    rng, decoder = np.random.default_rng(0), lm.decoder
    hidden, teacher = rng.normal(size=(2, 3, 150, 32)).astype(np.float32)
    targets, weights = rng.integers(1024, size=(3, 150)), rng.normal(size=(3, 150))
    scored = rng.random((3, 150)) < np.array([[0.95], [0.0], [0.3]])
    head = decoder.head[...].T

    def compute_dense(x):
        if loss is compute_cross_entropy:
            return optax.softmax_cross_entropy_with_integer_labels(x @ head, targets) * scored
        return compute_dense_kl(x @ head, teacher @ head) * scored

    def compute_sliced(x):
        return loss(decoder, x, jnp.asarray(targets if loss is compute_cross_entropy else teacher), jnp.asarray(scored))

    def compute_with_gradient(f):
        return jax.jit(lambda x: (f(x), jax.grad(lambda x: (f(x) * weights).sum())(x)))(hidden)

    for actual, expected in zip(
        compute_with_gradient(compute_sliced), compute_with_gradient(compute_dense), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_loss_never_holds_all_logits(lm):
    hidden, targets = jnp.zeros((1, 8192, 32)), jnp.zeros((1, 8192), int)
    gradient = jax.jit(jax.grad(lambda x, t: compute_cross_entropy(lm.decoder, x, t, t == 0).sum()))
    assert gradient.lower(hidden, targets).compile().memory_analysis().temp_size_in_bytes < 8192 * 1024 * 4 / 4
