"""Images of vision-language examples: their tiles and their placeholder tokens."""
