"""Imports and exports the Hugging Face format, which transformers and the serving engines read."""
