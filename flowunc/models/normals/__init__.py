"""Networks that predict surface normals from one image."""
