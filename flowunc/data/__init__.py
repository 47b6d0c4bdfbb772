"""File formats, datasets and procedural scenes."""
