import jax
import jax.numpy as jnp

from flowunc import ops


def test_convolve_derivatives_use_the_fast_layout_inside_scan():
    def compute_loss(kernel, image):
        def apply_layer(x, _):
            return jnp.tanh(ops.convolve(x, kernel)), None

        return jax.lax.scan(apply_layer, image, length=2)[0].sum()

    with jax.default_device(jax.devices("cpu")[0]):
        second_derivative = jax.jit(jax.grad(lambda *x: jax.grad(compute_loss)(*x).sum()))
        lowered = second_derivative.lower(jnp.ones((3, 3, 4, 4)), jnp.ones((2, 8, 8, 4)))
        hlo = lowered.compile().as_text()
    layouts = {text.split(",")[0].split()[0] for text in hlo.split("dim_labels=")[1:]}
    assert layouts == {"b01f_01io->b01f"} or jax.default_backend() != "cpu"
