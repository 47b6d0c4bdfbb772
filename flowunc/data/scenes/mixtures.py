"""The scene styles that the shipped flow models train on. The weights are relative."""

import dataclasses
import functools

from flowunc.data.scenes.style import VideoStyle

_GENERAL = VideoStyle(speed=(0.008, 0.75), texel=(0.65, 2.5), motion_blur=0.4, fog=0.25)
_derive_style = functools.partial(dataclasses.replace, _GENERAL)

STYLES = {
    "general": _derive_style(weight=19.0),
    "driving": _derive_style(
        weight=16.0,
        objects=18,
        speed=(0.04, 0.6),
        size=(0.04, 0.6),
        bending=0.7,
        relighting=2.0,
        parallax=1.0,
        still_camera=0.03,
        motion_blur=0.15,
        fog=0.08,
        grey=0.35,
    ),
    "action": _derive_style(
        weight=21.0,
        speed=(0.05, 0.9),
        size=(0.08, 1.1),
        texel=(0.65, 4.0),
        bending=2.0,
        relighting=1.5,
        defocus=2.5,
        motion_blur=0.7,
        fog=0.4,
    ),
    "slow": _derive_style(
        weight=9.0,
        objects=18,
        speed=(0.001, 0.15),
        size=(0.03, 0.6),
        texel=(0.5, 4.0),
        bending=1.5,
        noise=(0.0002, 0.03),
        still_camera=0.3,
        motion_blur=0.2,
        fog=0.08,
        compression=0.35,
    ),
    "sports": _derive_style(
        weight=5.0,
        objects=18,
        speed=(0.03, 0.6),
        size=(0.025, 0.35),
        parallax=0.3,
        still_camera=0.5,
        fog=0.05,
        projectiles=0.4,
        overlays=0.2,
    ),
    # Downscaled frames are sharper and less noisy.
    "downscaled": _derive_style(
        weight=4.0,
        speed=(0.004, 0.6),
        texel=(0.4, 1.4),
        noise=(0.0004, 0.015),
        defocus=0.8,
        compression=0.05,
    ),
    "tripod": _derive_style(
        weight=4.0,
        objects=6,
        speed=(0.004, 0.3),
        size=(0.04, 0.5),
        noise=(0.002, 0.05),
        still_camera=0.85,
        fog=0.05,
        flat_sky=0.6,
        flat_scenery=0.2,
        still=0.25,
        overlays=0.2,
        codec=0.5,
        duplicate=0.04,
    ),
    "screen": _derive_style(
        weight=5.0,
        objects=4,
        speed=(0.004, 0.3),
        size=(0.05, 0.5),
        relighting=0.3,
        motion_blur=0.1,
        fog=0.0,
        flat_scenery=1.0,
        panels=0.7,
        projectiles=0.15,
        still=0.3,
        no_camera=0.65,
        overlays=0.15,
        transmission_noise=0.25,
        codec=0.2,
        duplicate=0.12,
    ),
    # Without these, a moving edge between two flat regions is predicted to be static.
    "bands": _derive_style(
        weight=6.0, objects=0, fog=0.0, flat_scenery=1.0, bands=1.0, no_camera=0.3, cut=0.0
    ),
    "bordered": _derive_style(
        weight=14.0, speed=(0.004, 0.4), no_camera=0.3, borders=0.85, overlays=0.4, codec=0.25
    ),
    "projectiles": _derive_style(
        weight=4.5,
        speed=(0.001, 0.1),
        texel=(0.5, 2.0),
        relighting=0.3,
        still_camera=0.5,
        fog=0.05,
        projectiles=1.0,
        still=0.5,
        no_camera=0.4,
    ),
    "rotating": _derive_style(
        weight=3.0, speed=(0.001, 0.2), flat_sky=0.0, rotation=1.0, no_camera=0.2
    ),
}
