"""MLflow's own server and client, for tests/tracker_peers.rs.

`serve` runs the tracking server on the listening socket that is its stdin, with SQLite in the working folder.
`show` prints every run of the server at MLFLOW_TRACKING_URI as JSON.
"""

import json
import os
import socket
import sys


def serve():
    # `mlflow server` sets these and starts the same application in further processes, which a test would have to end.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = "sqlite:///mlflow.db"
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = "artifacts"
    # Its parts for generative AI warn at length of the packages that they lack.
    os.environ["MLFLOW_LOGGING_LEVEL"] = "ERROR"
    import uvicorn
    from mlflow.server.fastapi_app import app

    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=0)])


def show():
    from mlflow import MlflowClient

    client = MlflowClient()
    runs = []
    for experiment in client.search_experiments():
        for run in client.search_runs([experiment.experiment_id]):
            curves = {}
            for key in run.data.metrics:
                history = client.get_metric_history(run.info.run_id, key)
                curves[key] = sorted((point.step, point.value) for point in history)
            runs.append(
                {
                    "experiment": experiment.name,
                    "name": run.info.run_name,
                    "status": run.info.status,
                    "params": run.data.params,
                    "tags": run.data.tags,
                    "curves": curves,
                }
            )
    print(json.dumps(runs))


if __name__ == "__main__":
    {"serve": serve, "show": show}[sys.argv[1]]()
