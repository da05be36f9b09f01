"""BERT: a bidirectional encoder that is trained by masked language modelling."""
