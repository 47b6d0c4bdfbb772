"""The shipped `flow-fast`: the network with few iterations, on frames downscaled to 100,000 pixels.

    flowunc train flow_fast textures=textures/train train.minutes=9 -o runs/flow_fast

It continues from the shipped `flow`, or from `start_from=runs/flow`, without the uncertainty U-Net.
docs/model-card.md has the cost and the result.
"""

from typing import Any

from ml_collections import ConfigDict

from flowunc.configs import flow
from flowunc.inference.model import Model


def get_config() -> ConfigDict:
    config = flow.get_config()
    config.changes.update(max_pixels=100_000, iterations=(2, 2, 2), glances=0, critic_widths=())
    config.changes.update(zero_flow_dropout=0.0)
    config.update(start_from="flow", shapes=((192, 384),), learning_rate=8e-4)
    # Downscaled frames are sharper and less noisy.
    for style in config.styles.values():
        style.update(texel=(0.4, 0.6 * style.texel[1]), defocus=0.6 * style.defocus)
        style.update(noise=tuple(level / 2 for level in style.noise), compression=0.05)
    return config


def build(config: ConfigDict) -> dict[str, Any]:
    arguments = flow.build(config)
    module, params = arguments["model"].module, arguments["model"].variables.get("params", {})
    head = {name: tree for name, tree in params.get("head", {}).items() if name != "critic"}
    return arguments | {"model": Model(module, {"params": params | {"head": head}})}
