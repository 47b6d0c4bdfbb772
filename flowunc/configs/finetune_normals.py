"""Fine-tune a model of normals on RGB-D frames or normal maps, from one or more directories.

    flowunc train finetune_normals data=my_frames -o runs/mine

About a tenth of the frames are held out, and the trained model is calibrated on them.
"""

import dataclasses
import math
from typing import Any

from ml_collections import ConfigDict, config_dict

from flowunc.configs import finetune
from flowunc.configs.common.normals_data import load_normals_model
from flowunc.configs.flow import build_optimizer
from flowunc.data.frame_augmentation import FrameAugmentation
from flowunc.data.loading import Loader
from flowunc.losses import normals_loss

_DEFAULT_CROP = 480, 640


def get_config() -> ConfigDict:
    overrides = {
        "start_from": "normals",
        "encoder": "",  # A directory with the pretrained encoder, instead of the hub.
        "trainable": "decoder",  # Empty to train the encoder too.
        # The camera's, in degrees along a crop's longer side. The trained model keeps it.
        "field_of_view": config_dict.placeholder(float),
        "batch": 4,
        # By default, whole frames are resized to this area. Other crops narrow the field of view.
        "crop": _DEFAULT_CROP,
        "augmentation": dataclasses.asdict(FrameAugmentation()),
    }
    config = finetune.get_config()
    del config.augmentation
    config.update(overrides)
    return config


def build(config: ConfigDict) -> dict[str, Any]:
    loader = finetune.build_loader(config, FrameAugmentation(**config.augmentation), "normals")
    if (tuple(config.crop), tuple(config.augmentation.scale)) == (_DEFAULT_CROP, (0, 0)):
        loader = _use_whole_frames(loader)
    model = load_normals_model(config)
    if config.field_of_view is not None:
        model = model.using(field_of_view=config.field_of_view)
    return {
        "model": model,
        "data": loader,
        "loss": normals_loss,
        "optimizer": build_optimizer(config),
        "trainable": config.trainable or None,
        **config.train,
    }


def _use_whole_frames(loader: Loader) -> Loader:
    """Keeps the camera's field of view, at which the model predicts, for frames of any size."""
    size = loader.datasets[0][0]["valid"].shape
    scale = math.sqrt(math.prod(_DEFAULT_CROP) / math.prod(size))
    # At the smallest `scale`, each frame is resized to just cover the crop.
    augmentation = dataclasses.replace(loader.options["augmentation"][0], scale=(-8, -8))
    changes = {"crop": tuple(round(scale * side) for side in size), "augmentation": augmentation}
    return Loader(loader.datasets, **loader.options | changes)
