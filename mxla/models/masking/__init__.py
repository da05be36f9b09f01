"""What the samples of BERT and T5 have in common: runs of sentences in which random spans are masked."""
