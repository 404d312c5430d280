"""Prints the `text` column of each dataset that the JSON argument names, as `datasets` loads it."""

import json
import sys

import datasets

datasets.disable_progress_bars()
print(json.dumps([list(datasets.load_dataset(**request)["text"]) for request in json.loads(sys.argv[1])]))
