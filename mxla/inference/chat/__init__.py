"""What a reply holds besides its answer: tool calls and reasoning, in the markup of the model's chat template."""
