"""Opens any model, and converts weights and configs to and from other libraries' formats."""
