"""Finds users' files and reads their entries, in every supported format."""
