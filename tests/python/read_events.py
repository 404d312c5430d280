"""Prints the scalars that TensorBoard reads from a folder, as JSON: for each tag, pairs of step and value.

Usage: read_events.py FOLDER
"""

import json
import sys

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator


def main() -> None:
    reader = event_accumulator.EventAccumulator(sys.argv[1]).Reload()
    scalars = {tag: [[event.step, event.value] for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
    # The Python server's reader has its own rule for restarts.
    server = plugin_event_accumulator.EventAccumulator(sys.argv[1]).Reload()
    for tag, pairs in scalars.items():
        assert [event.step for event in server.Tensors(tag)] == [step for step, _ in pairs], tag
    print(json.dumps(scalars))


if __name__ == "__main__":
    main()
