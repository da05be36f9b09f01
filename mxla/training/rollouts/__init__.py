"""GRPO's data: prompts are read, an inference engine completes them, and rewards turn the completions into batches."""
