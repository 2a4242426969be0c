"""Runpod, through its REST API v2."""
