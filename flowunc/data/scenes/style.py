"""The parameters that define a distribution of scenes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    """The distribution of scenes. A tuple is a (min, max) range.

    Attributes:
        objects: the maximum number of objects, in front of a backdrop, a ground and two walls.
        speed: of the camera and of objects, in half image sizes per frame.
        size: an object's radius, in half image sizes.
        texel: the size of one texture pixel, in image pixels.
        bending: a multiplier of the non-rigid motion.
        relighting: a multiplier of the brightness change between the frames.
        noise: the standard deviation of the sensor noise, with white at 1.
        defocus: the largest standard deviation of the lens blur, in pixels.
        parallax: the probability that the camera translates through the scene.
        still_camera: the probability that only objects move.
        motion_blur, fog, compression, grey: the probability of that effect.
        padded: the probability that the last rows and columns repeat, as in edge padding.
        samples: the number of rays per pixel, distributed over its area and its exposure.
    """

    objects: int = 12
    speed: tuple[float, float] = (0.003, 0.4)
    size: tuple[float, float] = (0.07, 0.8)
    texel: tuple[float, float] = (0.65, 2.0)
    bending: float = 1.0
    relighting: float = 1.0
    noise: tuple[float, float] = (0.0008, 0.03)
    defocus: float = 1.6
    parallax: float = 0.55
    still_camera: float = 0.12
    motion_blur: float = 0.35
    fog: float = 0.2
    compression: float = 0.2
    grey: float = 0.15
    padded: float = 0.35
    samples: int = 6


@dataclass(frozen=True)
class VideoStyle(Style):
    """A `Style` with the content of ordinary video. Fractions are probabilities per scene.

    Attributes:
        weight: the relative probability that `VideoScenes` samples this style.
        flat_sky: a flat or graded background replaces the backdrop.
        flat_scenery: a 2D background (flat, graded, text, a grating or a photograph) replaces the
            backdrop, the walls and the ground.
        bands: that background is wide, flat bands that pan, so only their edges show the motion.
        panels: rectangles and discs of any size and fill, static or moving.
        projectiles: small objects that move many times their own size.
        still: no 3D layer moves. Noise and lighting still change.
        rotation: the camera rolls by up to 180 degrees, and zooms.
        no_camera: the frames are exact, as in a screen recording.
        cut: frame 2 is from another scene.
        borders, overlays: static bars at the edges, and static captions and logos.
        transmission_noise: noise added after the borders and overlays.
        codec: strong block compression, often with frame 2 predicted from frame 1.
        duplicate: frame 2 is a copy of frame 1.
    """

    weight: float = 1.0
    flat_sky: float = 0.02
    flat_scenery: float = 0.0
    bands: float = 0.0
    panels: float = 0.02
    projectiles: float = 0.03
    still: float = 0.005
    rotation: float = 0.0
    no_camera: float = 0.0
    cut: float = 0.008
    borders: float = 0.05
    overlays: float = 0.04
    transmission_noise: float = 0.02
    codec: float = 0.04
    duplicate: float = 0.005
