"""Training: the compiled step, the `Trainer` that runs it, and the loop around that. See docs/life-of-a-step.md."""
