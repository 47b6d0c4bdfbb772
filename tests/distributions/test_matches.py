import jax
import jax.numpy as jnp
import numpy as np

from flowunc.distributions.matches import Matches


def test_matches_gives_the_flow_and_density_of_the_matched_cell():
    logits = jnp.zeros((2, 3, 2, 3)).at[0, 0, 1, 2].set(50)
    matches = Matches(jax.nn.log_softmax(logits, (-1, -2)), 16)
    np.testing.assert_allclose(matches.mean[0, 0], (32, 16), atol=1e-4)
    np.testing.assert_array_equal(matches.sample(jax.random.key(0))[0, 0], (32, 16))
    density = np.exp(matches.log_prob(jnp.full((2, 3, 2), jnp.array([32.0, 16.0]))))
    np.testing.assert_allclose([density[0, 0], density[1, 1]], [1 / 256, 1 / 256 / 6], rtol=1e-4)
