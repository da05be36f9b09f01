"""Fills the Hub's cache for the tests on published models, which then run offline."""

from mxla.formats.opening import open_model

GPT2, SMOLLM2, INSTRUCT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT, T5, EMBEDDER = "google-bert/bert-base-uncased", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"

if __name__ == "__main__":
    for name in (GPT2, SMOLLM2, INSTRUCT, BERT, T5, EMBEDDER):
        open_model(name).weights()
