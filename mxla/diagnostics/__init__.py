"""Checks of an installation, a cluster and a user's own blocks."""
