"""Unwrapping a model."""

from ..unwrapping import extract_model_from_parallel

__all__ = ["extract_model_from_parallel"]
