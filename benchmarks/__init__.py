"""Measurements. Run each module from the repository's root, on an idle machine."""
