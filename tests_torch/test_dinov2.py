"""DINOv2-small against transformers, and the shipped normals model, on the real weights."""

import re
from pathlib import Path

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import safetensors.torch
import skimage.data
import torch
import transformers

import flowunc
from flowunc.models import DINOv2
from flowunc.storage.dinov2 import DINOV2_SMALL, load_encoder_variables


@pytest.fixture(scope="module", autouse=True)
def enable_hub_access():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield


@pytest.fixture(scope="module")
def reference(enable_hub_access):
    return transformers.Dinov2Model.from_pretrained(DINOV2_SMALL).eval()


# The first size downsamples the position embeddings. The second also upsamples them along x,
# and is not a multiple of the patch size.
@pytest.mark.parametrize("size", [(224, 224), (75, 590)])
def test_dinov2_features_match_transformers(reference, size):
    image = np.stack(skimage.data.stereo_motorcycle()[:2])[:, : size[0], : size[1]] / np.float32(
        255
    )
    normalised = (image - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    module = DINOv2(taps=(5, 12))
    with torch.no_grad():
        output = reference(torch.tensor(normalised).movedim(-1, 1), output_hidden_states=True)
        expected_outputs = reference.layernorm(output.hidden_states[5]), output.last_hidden_state
    actual = jax.jit(module.apply)(load_encoder_variables(DINOV2_SMALL, module), image)
    assert actual.shape == (2, size[0] // 14, size[1] // 14, 768)
    max_error = np.abs(
        actual - torch.cat(expected_outputs, -1)[:, 1:].numpy().reshape(actual.shape)
    ).max()
    assert max_error < 1e-3


def test_load_accepts_encoder_copies_in_both_formats(reference, tmp_path):
    reference.save_pretrained(tmp_path / "saved")
    arrays = safetensors.torch.load_file(tmp_path / "saved/model.safetensors")
    torch.save(arrays, tmp_path / "pytorch_model.bin")
    for directory in tmp_path / "saved", tmp_path:
        assert "encoder" in flowunc.load("normals", encoder=directory).variables["params"]


def test_shipped_normals_model_is_accurate_and_confident_on_floor():
    prediction = flowunc.load("normals")(skimage.data.stereo_motorcycle()[0])
    floor, engine = np.s_[460:495, 250:500], np.s_[250:330, 320:440]
    assert prediction.distance(np.float32([0, 0.97, 0.25]))[floor].mean() < 15
    assert 2 * prediction.expected_error[floor].mean() < prediction.expected_error[engine].mean()


@pytest.mark.parametrize("name", ["normals-model-card", "normals"])
def test_normals_documentation_examples_run(name, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / f"docs/{name}.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert "model" in names
