"""Train the shipped decoder briefly on each frozen encoder, and score it on the validation frames.

    python experiments/compare_encoders.py NYUV2/train

Both runs use the same frames, unmirrored and at the same size, and the same number of steps.
"""

from typing import Any

import jax
import jax.numpy as jnp
import tyro

import flowunc
from flowunc import ops
from flowunc.configs import normals
from flowunc.models import DINOv2, PhotographNormals
from flowunc.storage.efficientnet import open_efficientnet
from flowunc.training.config import read_config

EFFICIENTNET_B0 = "timm/efficientnet_b0.ra_in1k"


def build_with_efficientnet(config: Any) -> dict[str, Any]:
    """Like `normals.build`, on five feature levels, each resized to DINOv2's token grid."""
    module, variables = open_efficientnet(EFFICIENTNET_B0)
    variables = jax.device_put(variables)

    @jax.jit
    def encode_image(variables: Any, image: jax.Array) -> dict[str, jax.Array]:
        image = PhotographNormals(**config.model).resize_input(image)
        grid = [size // DINOv2.stride for size in image.shape[1:3]]
        levels = [ops.resize(level, *grid) for level in module.apply(variables, image)]
        return {"image": image, "features": jnp.concatenate(levels, -1)}

    return normals.build_with_encoder(
        config, EFFICIENTNET_B0, lambda image: encode_image(variables, image)
    )


def main(data: str, /, steps: int = 100, cache: str = "runs/normals_cache") -> None:
    overrides = [f"data={data}", f"cache={cache}", "views=(0,)", "batch=8", "warmup_steps=10"]
    config, _ = read_config("normals", [*overrides, f"train.steps={steps}"])
    builders = {"DINOv2-small": normals.build, "EfficientNet-B0": build_with_efficientnet}
    for name, build in builders.items():
        arguments = build(config)
        evaluate = arguments.pop("evaluate")
        metrics = evaluate(flowunc.train(**arguments, progress=False))
        print(f"{name}: {metrics['degrees']:.2f} degrees, AUSE {metrics['ause']:.3f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
