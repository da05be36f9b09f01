"""mxla's own checkpoint format, which loads under any parallel layout, and the run folder that holds it."""
