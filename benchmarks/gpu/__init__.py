"""`make gpu-check` and `make gpu-tune`: lists of jobs, and one driver that runs them on a GPU or rehearses on a CPU."""
