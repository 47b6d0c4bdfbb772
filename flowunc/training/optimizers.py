"""The learning-rate schedules and optimisers of the shipped models and the published recipes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flowunc.errors import InputError

# PyTorch's `OneCycleLR` defaults, as ratios of the peak learning rate to the first and the last.
_INITIAL_DIVISOR, _FINAL_DIVISOR = 25, 250_000


def build_plateau_schedule(peak: float, steps: int, *, warmup: int, decay: int) -> optax.Schedule:
    """Builds a schedule with a linear warm-up, a constant phase and a linear decay to zero.

    Until the decay starts, `steps` and `decay` can change without affecting the steps taken.

    Args:
        peak: the learning rate of the constant phase.
        steps: the step at which the rate reaches zero.
        warmup: the length of the warm-up, in steps.
        decay: the length of the decay, in steps. It is limited to `steps`.

    Returns:
        A function from the step to the learning rate.
    """
    decay = min(decay, steps)
    warmup_factor = optax.linear_schedule(0, 1, warmup)
    decay_factor = optax.linear_schedule(1, 0, decay, steps - decay)
    return lambda step: peak * warmup_factor(step + 1) * decay_factor(step)


def cosine_restarts(peak: float, cycle: int, *, warmup: int = 0) -> optax.Schedule:
    """Builds the SGDR schedule: a cosine decay from `peak` to zero, restarted every `cycle` steps.

    Args:
        peak: the learning rate at the start of each cycle.
        cycle: the length of a cycle, in steps.
        warmup: the length of a linear warm-up at the start of the run, in steps.

    Returns:
        A function from the step to the learning rate.
    """
    cosine_decay = optax.cosine_decay_schedule(peak, cycle)
    return lambda step: cosine_decay(step % cycle) * jnp.minimum((step + 1) / max(warmup, 1), 1)


def build_one_cycle_schedule(peak: float, steps: int) -> optax.Schedule:
    """Builds PyTorch's linear one-cycle schedule over `steps` + 100, with its peak after 5%."""
    total_steps = steps + 100
    scales: dict[Any, float] = {
        0.05 * total_steps - 1: _INITIAL_DIVISOR,
        total_steps - 1: 1 / _FINAL_DIVISOR,
    }
    return optax.piecewise_interpolate_schedule("linear", peak / _INITIAL_DIVISOR, scales)


def build_one_cycle_adamw(
    peak: float, steps: int, weight_decay: float
) -> optax.GradientTransformation:
    """Builds the optimiser of the RAFT family: AdamW with a linear one-cycle schedule.

    Args:
        peak: the maximum learning rate, reached after 5% of the schedule.
        steps: the length of the run. The schedule is 100 steps longer, as in the authors' code.
        weight_decay: applies to every parameter.

    Returns:
        The optimiser, which first clips the gradient's global norm to 1.
    """
    adamw = optax.adamw(build_one_cycle_schedule(peak, steps), weight_decay=weight_decay)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def build_cosine_cycle_schedule(
    initial_value: float, first_scale: float, second_scale: float, steps: int
) -> optax.Schedule:
    """Builds two half cosines, over 30% and 70% of `steps`. Each multiplies by its scale."""
    scales: dict[Any, float] = {
        max(0.3 * steps - 1, 0.5): first_scale,
        max(steps - 1, 1): second_scale,
    }
    return optax.piecewise_interpolate_schedule("cosine", initial_value, scales)


def build_cosine_cycle_adamw(
    peak: float, steps: int, *, weight_decay: float = 0.01, clip: float = 0.1
) -> optax.GradientTransformation:
    """Builds the optimiser of Bae et al. (2021): AdamW with PyTorch's default one-cycle policy.

    The momentum falls from 0.95 to 0.85 while the learning rate rises, and then both reverse.

    Args:
        peak: the maximum learning rate, reached after 30% of the steps.
        steps: the length of the schedule.
        weight_decay: applies to every parameter.
        clip: the maximum global norm of the gradient.

    Returns:
        The optimiser.
    """
    learning_rate = build_cosine_cycle_schedule(
        peak / _INITIAL_DIVISOR, _INITIAL_DIVISOR, 1 / _FINAL_DIVISOR, steps
    )
    momentum = build_cosine_cycle_schedule(0.95, 0.85 / 0.95, 0.95 / 0.85, steps)
    adamw = optax.inject_hyperparams(optax.adamw)(
        learning_rate, b1=momentum, weight_decay=weight_decay
    )
    return optax.chain(optax.clip_by_global_norm(clip), adamw)


def build_muon(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.0, clip: float = 1.0
) -> optax.GradientTransformation:
    """Builds Muon for dense and convolution kernels, with Adam for the other parameters.

    A kernel with fewer than 24 input or output channels also uses Adam.

    Args:
        learning_rate: a constant or a schedule, for both algorithms.
        weight_decay: the decoupled weight decay of the kernels that use Muon.
        clip: the maximum global norm of the gradient.

    Returns:
        The optimiser.
    """

    def get_matrix_axes(array: jax.Array) -> Any:
        if array.ndim < 2 or min(array.shape[-2:]) < 24:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(array.ndim - 1)), array.ndim - 1)

    return optax.chain(
        optax.clip_by_global_norm(clip),
        optax.contrib.muon(
            learning_rate,
            weight_decay=weight_decay,
            adam_b2=0.99,
            consistent_rms=0.2,  # Matches the size of Adam's updates, so one rate serves both.
            muon_weight_dimension_numbers=lambda params: jax.tree.map(get_matrix_axes, params),
        ),
    )


class WeightAverageState(NamedTuple):
    step_count: jax.Array
    average: Any


def average_weights(horizon: int) -> optax.GradientTransformation:
    """Tracks a moving average of the weights, which `flowunc.train` then saves and returns.

    The average removes most of the noise of a constant learning rate, so a run can stop at any
    step.

    Args:
        horizon: the approximate number of steps in the average. It is limited to the last tenth of
            the steps taken.

    Returns:
        A transformation that does not change the updates. Put it last in an `optax.chain`.

    Raises:
        InputError: `horizon` is below 1.
    """
    if horizon < 1:
        raise InputError(f"`horizon` must be at least 1, which disables averaging, got {horizon}")

    def init_state(params: Any) -> WeightAverageState:
        return WeightAverageState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, params))

    def update_average(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        step_size = 1 / jnp.minimum(1 + state.step_count / 10, horizon)
        average = optax.incremental_update(
            optax.apply_updates(params, updates), state.average, step_size
        )
        return updates, WeightAverageState(state.step_count + 1, average)

    return optax.GradientTransformation(init_state, update_average)


def get_weight_average(optimizer_state: Any) -> Any | None:
    """Returns the average that `average_weights` holds in `optimizer_state`, or None."""
    nodes = jax.tree.leaves(optimizer_state, lambda node: isinstance(node, WeightAverageState))
    return next((node.average for node in nodes if isinstance(node, WeightAverageState)), None)
