"""`idem migrate`, which converts a store of format 1. No other code reads that format."""
