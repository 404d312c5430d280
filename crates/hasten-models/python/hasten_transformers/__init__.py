"""The Python side of running a model through transformers. `src/transformers` embeds these files, and calls them."""
