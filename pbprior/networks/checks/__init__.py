"""Checks on a network, made before it is trained."""
