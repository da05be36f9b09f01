"""Models in the form that transformers and the serving engines read."""
