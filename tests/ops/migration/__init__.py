"""Stores that the release of format 1 wrote, and what becomes of them."""
