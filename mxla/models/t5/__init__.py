"""T5: an encoder and a decoder that are trained by span corruption, or on pairs of texts."""
