"""The configs that `flowunc train` accepts by name.

Users copy these files, so they import only public names and other modules of this package.
"""
