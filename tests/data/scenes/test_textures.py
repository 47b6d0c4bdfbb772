import numpy as np
import pytest

from flowunc import InputError
from flowunc.data.images import write_image
from flowunc.data.scenes.textures import TEXT_COUNT, generate_patterns, load_textures


@pytest.mark.quick
def test_load_textures_includes_a_directory_of_images(tmp_path):
    with pytest.raises(InputError, match="no images"):
        load_textures(tmp_path)
    write_image(tmp_path / "red.png", np.full((30, 50, 3), (200, 0, 0), np.uint8))
    textures = load_textures(tmp_path, size=16, built_in=2)
    assert textures.shape == (3, 16, 16, 3)
    assert (textures[0] == (200, 0, 0)).all()


def test_generate_patterns_returns_text_and_periodic_masks():
    patterns = generate_patterns() / 255
    coverage = patterns.mean((1, 2))
    assert ((coverage[:TEXT_COUNT] > 0.005) & (coverage[:TEXT_COUNT] < 0.4)).all()
    np.testing.assert_allclose(coverage[TEXT_COUNT:], 0.5, atol=0.02)
