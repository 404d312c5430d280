"""What all the benchmarks share, so that each only says what it compares.

A benchmark is a list of parts. A part is a generator that runs some jobs and yields figures, and `run_parts` repeats
the parts, prints the table and sets the exit status.

Nothing that a benchmark imports from here may import torch: a child's peak memory is never reported as less than its
parent's. `limits.py` and `random_model.py` need torch, and so run as programs.
"""
