"""The compact flow network, which the shipped flow models and the assessor use."""
