import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flowunc.cli.main import main
from flowunc.configs import finetune
from flowunc.data.datasets import Dataset, Example
from flowunc.training.config import read_config

helpers = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("helpers.py"))))
CONFIG = helpers.CONFIG


@pytest.mark.parametrize("override", ["rat=1", "rate=fast", "rate", "train.steps='a'"])
def test_read_config_names_an_invalid_override(tmp_path, override):
    with pytest.raises(SystemExit, match=override):
        main(["train", CONFIG, override, "-o", str(tmp_path)])


def test_finetune_normals_keeps_the_whole_frame_by_default(monkeypatch):
    image = np.broadcast_to(np.linspace(0, 255, 960).astype(np.uint8)[:, None], (540, 960, 3))
    normals = np.broadcast_to(np.float32([0, 0, 1]), (540, 960, 3))
    frame = {"image": image.copy(), "normals": normals, "valid": np.ones((540, 960), bool)}
    dataset = Dataset("frames", "rgbd", (Example("0", lambda: frame),), "normals")
    overrides = ["data=frames", "batch=1", "augmentation.flip=0.0", "augmentation.colour=0.0"]
    config, build = read_config("finetune_normals", overrides)
    monkeypatch.setattr(finetune, "open_dataset", lambda *_, **__: dataset)
    monkeypatch.setitem(build.__globals__, "load_normals_model", lambda _: None)
    images = next(iter(build(config)["data"]))["image"]
    assert images.shape == (1, 416, 739, 3)
    np.testing.assert_allclose(images[0, 0, [0, -1], 0], [0, 1], atol=0.01)
