"""Metrics, events, progress, profiles and the report of a training run. Nothing here depends on the trainer."""
