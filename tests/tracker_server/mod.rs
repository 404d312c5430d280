//! A server on loopback that keeps runs as MLflow's and W&B's do, and that can be out of order.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

#[derive(Clone, Default)]
pub(crate) enum Health {
    #[default]
    Up,
    /// It answers every request with this status line, and any headers after it.
    Answers(String),
    Hangs,
    /// It does what it is asked, and of every fifth request the answer is lost.
    LosesAnswers,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) health: Health,
    /// Each one's head and body.
    pub(crate) requests: Vec<String>,
    experiments: Vec<String>,
    pub(crate) mlflow_runs: Vec<MlflowRun>,
    /// By id.
    pub(crate) wandb_runs: BTreeMap<String, WandbRun>,
}

#[derive(Default)]
pub(crate) struct MlflowRun {
    pub(crate) experiment: String,
    pub(crate) created: Value,
    pub(crate) status: String,
    pub(crate) params: Vec<Value>,
    /// All that were sent, with any repeats.
    pub(crate) metrics: Vec<Value>,
}

#[derive(Default)]
pub(crate) struct WandbRun {
    /// The variables of the requests that made or changed it.
    pub(crate) settings: Value,
    pub(crate) history: Vec<Value>,
    pub(crate) summary: Value,
    pub(crate) exit_code: Option<i64>,
}

pub(crate) struct Server {
    pub(crate) url: String,
    state: Arc<Mutex<State>>,
}

/// Keeps the machine's own trackers, credentials and proxies from a command.
pub(crate) fn isolate<'a>(command: &'a mut Command, home: &std::path::Path) -> &'a mut Command {
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("MLFLOW_") || upper.starts_with("WANDB_") || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command.env("NETRC", home.join("netrc")).env("WANDB_CONFIG_DIR", home.join("wandb-config"))
}

impl Server {
    pub(crate) fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = Arc::clone(&server.state);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = Arc::clone(&state);
                std::thread::spawn(move || serve(&stream, &state));
            }
        });
        server
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    let length = head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let target = head.split(' ').nth(1).unwrap();

    let mut state = state.lock().unwrap();
    state.requests.push(format!("{head}{}", String::from_utf8_lossy(&body)));
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let (status, reply) = match state.health.clone() {
        Health::Answers(status) => (status, Value::Null),
        Health::Hangs => {
            drop(state);
            return io::copy(&mut reader, &mut io::sink()).map(drop);
        }
        health => {
            let reply = match target.strip_prefix("/api/2.0/mlflow/") {
                Some(route) => state.mlflow(route, &body),
                None => state.wandb(target, &body),
            };
            if matches!(health, Health::LosesAnswers) && state.requests.len().is_multiple_of(5) {
                return Ok(());
            }
            (if reply["error_code"].is_null() { "200 OK" } else { "404 Not Found" }.to_owned(), reply)
        }
    };
    let reply = reply.to_string();
    write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{reply}", reply.len())
}

fn items(list: &Value) -> Vec<Value> {
    list.as_array().cloned().unwrap_or_default()
}

impl State {
    /// An experiment's id is its name, and a run's is its position.
    fn mlflow(&mut self, target: &str, body: &Value) -> Value {
        let (route, query) = target.split_once('=').unwrap_or((target, ""));
        let id = body["run_id"].as_str().unwrap_or(query).parse().unwrap_or(usize::MAX);
        match route {
            "experiments/get-by-name?experiment_name" if self.experiments.iter().any(|name| name == query) => {
                return json!({ "experiment": { "experiment_id": query } });
            }
            "experiments/create" => self.experiments.push(body["name"].as_str().unwrap().to_owned()),
            "runs/search" => {
                let is_sought = |run: &MlflowRun| {
                    body["experiment_ids"][0] == run.experiment
                        && body["filter"].as_str().unwrap().contains(run.created["tags"][0]["value"].as_str().unwrap())
                };
                if let Some(id) = self.mlflow_runs.iter().position(is_sought) {
                    return json!({ "runs": [self.describe(id)] });
                }
            }
            "runs/create" => {
                self.mlflow_runs.push(MlflowRun {
                    experiment: body["experiment_id"].as_str().unwrap().to_owned(),
                    created: body.clone(),
                    status: "RUNNING".to_owned(),
                    ..MlflowRun::default()
                });
                return json!({ "run": self.describe(self.mlflow_runs.len() - 1) });
            }
            "runs/get?run_id" => return json!({ "run": self.describe(id) }),
            "runs/update" => body["status"].as_str().unwrap().clone_into(&mut self.mlflow_runs[id].status),
            "runs/log-batch" => {
                self.mlflow_runs[id].params.extend(items(&body["params"]));
                self.mlflow_runs[id].metrics.extend(items(&body["metrics"]));
            }
            _ => return json!({ "error_code": "RESOURCE_DOES_NOT_EXIST" }),
        }
        json!({})
    }

    fn describe(&self, id: usize) -> Value {
        let run = &self.mlflow_runs[id];
        let latest: BTreeMap<_, _> = run.metrics.iter().map(|metric| (metric["key"].as_str(), metric)).collect();
        json!({
            "info": { "run_id": id.to_string(), "experiment_id": run.experiment, "status": run.status },
            "data": { "params": run.params, "metrics": latest.values().collect::<Vec<_>>() },
        })
    }

    fn wandb(&mut self, target: &str, body: &Value) -> Value {
        let variables = &body["variables"];
        if body["operationName"] == "UpsertBucket" {
            let run = self.wandb_runs.entry(variables["name"].as_str().unwrap().to_owned()).or_default();
            for (key, value) in variables.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()) {
                run.settings[key] = value.clone();
            }
            let project = json!({ "name": variables["project"], "entity": { "name": "team" } });
            let bucket =
                json!({ "name": variables["name"], "project": project, "historyLineCount": run.history.len() });
            return json!({ "data": { "upsertBucket": { "bucket": bucket } } });
        }
        let Some(path) = target.strip_suffix("/file_stream") else {
            // W&B's client also asks where to put its own files.
            return json!({ "data": { "createRunFiles": { "runID": "", "uploadHeaders": [], "files": [] } } });
        };
        let run = self.wandb_runs.get_mut(path.rsplit('/').next().unwrap()).unwrap();
        let parsed = |line: &Value| serde_json::from_str::<Value>(line.as_str().unwrap()).unwrap();
        let history = &body["files"]["wandb-history.jsonl"];
        if let Some(offset) = history["offset"].as_u64() {
            let lines = items(&history["content"]);
            let replaced = offset as usize..run.history.len().min(offset as usize + lines.len());
            run.history.splice(replaced, lines.iter().map(parsed));
        }
        if let Some(line) = body["files"]["wandb-summary.json"]["content"].get(0) {
            run.summary = parsed(line);
        }
        if body["complete"] == true {
            run.exit_code = body["exitcode"].as_i64();
        }
        json!({})
    }
}

impl MlflowRun {
    pub(crate) fn curve(&self, key: &str) -> Vec<(u64, f64)> {
        let points = self.metrics.iter().filter(|metric| metric["key"] == key);
        points.map(|metric| (metric["step"].as_u64().unwrap(), metric["value"].as_f64().unwrap())).collect()
    }
}

impl WandbRun {
    pub(crate) fn curve(&self, key: &str) -> Vec<(u64, f64)> {
        self.history.iter().filter_map(|row| Some((row["_step"].as_u64()?, row[key].as_f64()?))).collect()
    }
}

/// The steps and values under one name in a run's `metrics.jsonl`.
pub(crate) fn logged_curve(output: &std::path::Path, key: &str) -> Vec<(u64, f64)> {
    let text = std::fs::read_to_string(output.join("metrics.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let curve: Vec<_> = lines.filter_map(|line| Some((line["step"].as_u64()?, line[key].as_f64()?))).collect();
    assert!(!curve.is_empty(), "no {key} was logged");
    curve
}
