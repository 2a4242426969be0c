"""Reads variants and references, and writes scored variants."""
