//! MLflow, through its [REST API](https://mlflow.org/docs/latest/api_reference/rest-api.html).

use std::collections::HashMap;
use std::io;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use super::http::{Address, Client, Reply, basic_authorization, default_tls, escaped, variable};
use super::rows::Row;
use super::upload::{RunStatus, Service, TrackedRun, Uploads};

const API: &str = "/api/2.0/mlflow";
const CREDENTIALS: &str = "MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD";
const DEFAULT_EXPERIMENT: &str = "Default";
/// The server chooses a run's id, so a run is found again by this tag.
const ID_TAG: &str = "hasten.run_id";

// The server's limits. Older ones take no longer value.
const METRICS_PER_BATCH: usize = 1000;
const PARAMETERS_PER_BATCH: usize = 100;
const LONGEST_KEY: usize = 250;
const LONGEST_VALUE: usize = 500;

/// An MLflow tracking server, which has not been contacted.
#[derive(Clone)]
pub struct Mlflow {
    client: Client,
}

impl Mlflow {
    /// From `MLFLOW_TRACKING_URI` and the variables for credentials. An error says what to set.
    pub fn from_env() -> Result<Self, String> {
        const REMEDY: &str = "Set it to a server's address, such as http://127.0.0.1:5000; `mlflow server` starts one.";
        let Some(uri) = variable("MLFLOW_TRACKING_URI") else {
            return Err(format!("MLFLOW_TRACKING_URI is not set. {REMEDY}"));
        };
        if uri.starts_with("databricks") {
            return Err("MLFLOW_TRACKING_URI names a Databricks profile, which hasten does not read. Set it to the \
                        workspace's https address, and MLFLOW_TRACKING_TOKEN to a token."
                .to_owned());
        }
        // The URI is not shown, because a database's has a password.
        let Some(address) = Address::parse(&uri) else {
            return Err(format!(
                "MLFLOW_TRACKING_URI is no http or https address, and hasten does not write MLflow's files or database \
                 itself. {REMEDY}"
            ));
        };
        if variable("MLFLOW_TRACKING_AUTH").is_some() || is_true("MLFLOW_TRACKING_AWS_SIGV4") {
            return Err(format!(
                "MLFLOW_TRACKING_AUTH and MLFLOW_TRACKING_AWS_SIGV4 need MLflow's Python plug-ins. Unset them, and set \
                 {CREDENTIALS}."
            ));
        }

        let mut client = Client::new(&address, tls_from_env()?)?;
        if let Some(authorization) = authorization_from_env()?.or(address.authorization) {
            client.set_header("authorization", &authorization, "MLFLOW_TRACKING_TOKEN")?;
        }
        if let Some(workspace) = variable("MLFLOW_WORKSPACE") {
            client.set_header("x-mlflow-workspace", &workspace, "MLFLOW_WORKSPACE")?;
        }
        Ok(Self { client })
    }

    /// Starts the thread that logs the run.
    pub fn start(&self, run: &TrackedRun, uploads: &mut Uploads) -> io::Result<()> {
        let experiment = match run.project.clone().or_else(|| variable("MLFLOW_EXPERIMENT_NAME")) {
            Some(name) => Experiment::Name(name),
            None => match variable("MLFLOW_EXPERIMENT_ID") {
                Some(id) => Experiment::Id(id),
                None => Experiment::Name(DEFAULT_EXPERIMENT.to_owned()),
            },
        };
        uploads.add(MlflowRun {
            client: self.client.clone(),
            run: run.clone(),
            experiment,
            run_id: variable("MLFLOW_RUN_ID"),
            last_steps: HashMap::new(),
        })
    }
}

fn is_true(name: &str) -> bool {
    variable(name).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
}

/// As in MLflow's client, a name and a password win over a token.
fn authorization_from_env() -> Result<Option<String>, String> {
    let token = variable("MLFLOW_TRACKING_TOKEN");
    match (variable("MLFLOW_TRACKING_USERNAME"), variable("MLFLOW_TRACKING_PASSWORD")) {
        (Some(user), Some(password)) => Ok(Some(basic_authorization(&user, &password))),
        (Some(_), None) | (None, Some(_)) if token.is_none() => {
            Err("only one of MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD is set. Set both.".to_owned())
        }
        _ => Ok(token.map(|token| format!("Bearer {token}"))),
    }
}

fn tls_from_env() -> Result<TlsConfig, String> {
    let mut tls = default_tls().disable_verification(is_true("MLFLOW_TRACKING_INSECURE_TLS"));
    if let Some(pem) = PemFile::named_by("MLFLOW_TRACKING_SERVER_CERT_PATH")? {
        tls = tls.root_certs(RootCerts::new_with_certs(&pem.certificates));
    }
    if let Some(pem) = PemFile::named_by("MLFLOW_TRACKING_CLIENT_CERT_PATH")? {
        let key = pem.key.ok_or("MLFLOW_TRACKING_CLIENT_CERT_PATH has no private key. Add it to the file.")?;
        tls = tls.client_cert(Some(ClientCert::new_with_certs(&pem.certificates, key)));
    }
    Ok(tls.build())
}

struct PemFile {
    certificates: Vec<Certificate<'static>>,
    key: Option<PrivateKey<'static>>,
}

impl PemFile {
    fn named_by(name: &str) -> Result<Option<Self>, String> {
        let Some(path) = variable(name) else { return Ok(None) };
        let bytes = fs_err::read(&path).map_err(|error| format!("{name}: {error}. Name a PEM file."))?;
        let mut pem = Self { certificates: Vec::new(), key: None };
        for item in parse_pem(&bytes).map_while(Result::ok) {
            match item {
                PemItem::Certificate(certificate) => pem.certificates.push(certificate),
                PemItem::PrivateKey(key) => pem.key = Some(key),
                _ => {}
            }
        }
        if pem.certificates.is_empty() {
            return Err(format!("{name}: {path} holds no certificate. Name a PEM file."));
        }
        Ok(Some(pem))
    }
}

enum Experiment {
    Name(String),
    Id(String),
}

struct MlflowRun {
    client: Client,
    run: TrackedRun,
    experiment: Experiment,
    /// The server's id for the run, once it is known.
    run_id: Option<String>,
    /// The last step that the server had of each metric, when it was connected to.
    last_steps: HashMap<String, u64>,
}

impl MlflowRun {
    fn get(&self, route: &str, key: &str, value: &str) -> io::Result<Reply> {
        self.client.get(&format!("{API}/{route}?{key}={}", escaped(value)))
    }

    fn post(&self, route: &str, body: &Value) -> io::Result<Value> {
        self.client.accepted(self.client.post(&format!("{API}/{route}"), body)?, CREDENTIALS)
    }

    /// Makes the experiment if there is none of that name.
    fn experiment_id(&self) -> io::Result<String> {
        let name = match &self.experiment {
            Experiment::Id(id) => return Ok(id.clone()),
            Experiment::Name(name) => name,
        };
        let mut reply = self.get("experiments/get-by-name", "experiment_name", name)?;
        if reply.body["error_code"] == "RESOURCE_DOES_NOT_EXIST" {
            let created = self.client.post(&format!("{API}/experiments/create"), &json!({ "name": name }))?;
            // Another run of a sweep may have been first.
            if created.body["error_code"] != "RESOURCE_ALREADY_EXISTS" {
                self.client.accepted(created, CREDENTIALS)?;
            }
            reply = self.get("experiments/get-by-name", "experiment_name", name)?;
        }
        self.client.text_in(&self.client.accepted(reply, CREDENTIALS)?, "/experiment/experiment_id")
    }

    /// The run as the server has it: its `info` and its `data`.
    fn find_or_create(&self) -> io::Result<Value> {
        if let Some(id) = &self.run_id {
            return Ok(self.client.accepted(self.get("runs/get", "run_id", id)?, CREDENTIALS)?["run"].clone());
        }
        let experiment_id = self.experiment_id()?;
        let filter = format!("tags.`{ID_TAG}` = '{}'", self.run.id);
        let search = json!({ "experiment_ids": [experiment_id], "filter": filter, "max_results": 1 });
        if let Some(found) = self.post("runs/search", &search)?.pointer("/runs/0") {
            return Ok(found.clone());
        }
        let new_run = json!({
            "experiment_id": experiment_id,
            "run_name": self.run.name.as_ref().unwrap_or(&self.run.default_name),
            "start_time": self.run.start_time() * 1000,
            "tags": [{ "key": ID_TAG, "value": self.run.id }, { "key": "mlflow.source.name", "value": "hasten" }],
        });
        Ok(self.post("runs/create", &new_run)?["run"].clone())
    }

    /// MLflow never changes a parameter, so one that a resume has changed becomes a tag.
    fn log_parameters(&self, logged: &[Value]) -> io::Result<()> {
        let mut parameters = Vec::new();
        let mut tags = Vec::new();
        for (name, value) in &self.run.parameters {
            let key = valid_key(name);
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let text = &text[..text.floor_char_boundary(LONGEST_VALUE)];
            match logged.iter().find(|parameter| parameter["key"] == key) {
                None => parameters.push(json!({ "key": key, "value": text })),
                Some(old) if old["value"].as_str().unwrap_or_default() == text => {}
                Some(_) => tags.push(json!({ "key": format!("resumed.{key}"), "value": text })),
            }
        }
        self.log_batches("params", &parameters, PARAMETERS_PER_BATCH)?;
        self.log_batches("tags", &tags, PARAMETERS_PER_BATCH)
    }

    fn log_batches(&self, kind: &str, items: &[Value], batch_size: usize) -> io::Result<()> {
        for batch in items.chunks(batch_size) {
            self.post("runs/log-batch", &json!({ "run_id": self.run_id, kind: batch }))?;
        }
        Ok(())
    }

    fn has_metric(&self, key: &str, step: usize) -> bool {
        self.last_steps.get(key).is_some_and(|last| step as u64 <= *last)
    }
}

impl Service for MlflowRun {
    const NAME: &'static str = "MLflow";

    fn connect(&mut self) -> io::Result<String> {
        let found = self.find_or_create()?;
        let run_id = self.client.text_in(&found, "/info/run_id")?;
        let experiment_id = self.client.text_in(&found, "/info/experiment_id")?;
        self.run_id = Some(run_id.clone());

        let listed = |kind: &str| found["data"][kind].as_array().map(Vec::as_slice).unwrap_or_default();
        self.last_steps.clear();
        for metric in listed("metrics") {
            // Protobuf's JSON may give a 64-bit number as a string, and leave out a 0.
            let step = metric["step"].as_u64().or_else(|| metric["step"].as_str()?.parse().ok());
            self.last_steps.insert(metric["key"].as_str().unwrap_or_default().to_owned(), step.unwrap_or(0));
        }
        if found["info"]["status"] != "RUNNING" {
            self.post("runs/update", &json!({ "run_id": run_id, "status": "RUNNING" }))?;
        }
        self.log_parameters(listed("params"))?;
        Ok(format!("MLflow: {}/#/experiments/{experiment_id}/runs/{run_id}", self.client.url()))
    }

    fn has(&self, row: &Row) -> bool {
        row.values.keys().any(|name| self.has_metric(&valid_key(name), row.step))
    }

    fn send(&mut self, rows: &[Row]) -> io::Result<()> {
        let mut metrics = Vec::new();
        for row in rows {
            let timestamp = (self.run.timestamp(row) * 1000.0) as u64;
            for (name, value) in &row.values {
                let key = valid_key(name);
                if !self.has_metric(&key, row.step) {
                    metrics.push(json!({ "key": key, "value": value, "timestamp": timestamp, "step": row.step }));
                }
            }
        }
        self.log_batches("metrics", &metrics, METRICS_PER_BATCH)
    }

    fn finish(&mut self, status: RunStatus) -> io::Result<()> {
        let status = match status {
            RunStatus::Finished => "FINISHED",
            RunStatus::Killed => "KILLED",
            RunStatus::Failed => "FAILED",
        };
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        self.post("runs/update", &json!({ "run_id": self.run_id, "status": status, "end_time": now })).map(drop)
    }
}

/// A name may come from a class or a reward, and one that MLflow refuses would cost its whole batch.
///
/// MLflow also takes a key for a path. Other characters are written by their numbers, which keeps names apart.
fn valid_key(name: &str) -> String {
    let is_plain_path = name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'));
    let mut key = String::new();
    for character in name.chars() {
        match character {
            'a'..='z' | 'A'..='Z' | '0'..='9' | '_' | '-' | ' ' => key.push(character),
            '.' | '/' if is_plain_path => key.push(character),
            _ => key.extend(format!("_u{:04x}", u32::from(character)).chars()),
        }
    }
    key.truncate(LONGEST_KEY);
    key.trim_end_matches(['/', '.']).to_owned()
}

#[cfg(test)]
mod tests {
    use super::valid_key;

    #[test]
    fn any_name_becomes_a_key_that_mlflow_takes() {
        assert_eq!(valid_key("rewards/exact match"), "rewards/exact match");
        assert_eq!(valid_key("eval_chrf++"), "eval_chrf_u002b_u002b");
        assert_eq!(valid_key("f1/../é"), "f1_u002f_u002e_u002e_u002f_u00e9");
        assert_eq!(valid_key(&"x".repeat(300)).len(), 250);
    }
}
