"""The parts of benchmarks/gpu.py. Only the peer's process imports torch."""
