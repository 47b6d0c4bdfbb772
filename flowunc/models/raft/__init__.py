"""RAFT, GMA and SEA-RAFT, with the published architectures, so that their checkpoints load."""

from flowunc.models.raft.base import RAFTBackbone, RAFTBase
from flowunc.models.raft.raft import GMA, RAFT, RAFTLarge, RAFTSmall
from flowunc.models.raft.sea_raft import SEARAFT, SEARAFTLarge, SEARAFTMedium, SEARAFTSmall

__all__ = [
    "GMA",
    "RAFT",
    "SEARAFT",
    "RAFTBackbone",
    "RAFTBase",
    "RAFTLarge",
    "RAFTSmall",
    "SEARAFTLarge",
    "SEARAFTMedium",
    "SEARAFTSmall",
]
