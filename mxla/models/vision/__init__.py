"""Vision-language models in the manner of LLaVA: a ViT and a projector in front of a decoder."""
