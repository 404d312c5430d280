//! A run on a W&B server, by the two requests with which W&B's client makes a run and streams its history.

use std::io;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{WandbRun, exit_code};
use crate::trackers::Values;
use crate::trackers::http::{Client, escaped};
use crate::trackers::rows::Row;
use crate::trackers::upload::{RunStatus, Service};

const CREDENTIALS: &str = "WANDB_API_KEY and WANDB_ENTITY";
/// The server takes a run that it hears nothing of for crashed.
const HEARTBEAT: Duration = Duration::from_secs(30);
/// Rows gather for this long, since the hosted service limits the requests of all a team's runs together.
const BATCHING_TIME: Duration = Duration::from_secs(15);
const BATCH_ROWS: usize = 200;
/// Makes the run, or finds it by its id. "Bucket" is the API's word for a run, and "model" for a project.
const UPSERT_RUN: &str = "\
    mutation UpsertBucket($name: String, $project: String, $entity: String, $groupName: String, $displayName: String, \
    $notes: String, $config: JSONString, $jobType: String, $tags: [String!]) { \
    upsertBucket(input: {name: $name, modelName: $project, entityName: $entity, groupName: $groupName, \
    displayName: $displayName, notes: $notes, config: $config, jobType: $jobType, tags: $tags}) { \
    bucket { name project { name entity { name } } historyLineCount } } }";

pub(super) struct LiveRun {
    client: Client,
    run: WandbRun,
    stream_path: String,
    /// The rows that the server had when it was connected to.
    earlier_rows: usize,
    /// The last value under each name.
    summary: Values,
    /// Lines of the history that wait to be sent, and the position of the first.
    waiting: Vec<String>,
    offset: usize,
    last_request: Option<Instant>,
}

impl LiveRun {
    pub(super) fn new(client: Client, run: WandbRun) -> Self {
        Self {
            client,
            run,
            stream_path: String::new(),
            earlier_rows: 0,
            summary: Values::new(),
            waiting: Vec::new(),
            offset: 0,
            last_request: None,
        }
    }

    fn post(&self, path: &str, body: &Value) -> io::Result<Value> {
        self.client.accepted(self.client.post(path, body)?, CREDENTIALS)
    }

    /// With no rows, it is a heartbeat.
    fn send_waiting(&mut self) -> io::Result<()> {
        let mut body = json!({});
        if !self.waiting.is_empty() {
            body["files"] = json!({
                "wandb-history.jsonl": { "offset": self.offset, "content": self.waiting },
                "wandb-summary.json": { "offset": 0, "content": [json!(self.summary).to_string()] },
            });
        }
        self.post(&self.stream_path, &body)?;
        self.waiting.clear();
        self.last_request = Some(Instant::now());
        Ok(())
    }
}

impl Service for LiveRun {
    const NAME: &'static str = "W&B";

    fn connect(&mut self) -> io::Result<String> {
        let run = &self.run;
        let parameters = run.tracked.parameters.iter();
        let config: Value = parameters.map(|(name, value)| (name.clone(), json!({ "value": value }))).collect();
        let variables = json!({
            "name": run.id,
            "project": run.project,
            "entity": run.entity,
            "groupName": run.group,
            "displayName": run.display_name,
            "notes": run.notes,
            "config": config.to_string(),
            "jobType": run.job_type,
            // An empty list would remove the tags that were added in the browser.
            "tags": if run.tags.is_empty() { Value::Null } else { json!(run.tags) },
        });
        let request = json!({ "operationName": "UpsertBucket", "query": UPSERT_RUN, "variables": variables });
        let reply = self.post("/graphql", &request)?;
        let bucket = &reply["data"]["upsertBucket"]["bucket"];
        let entity = self.client.text_in(bucket, "/project/entity/name")?;
        let project = self.client.text_in(bucket, "/project/name")?;

        let location = format!("W&B: the run {entity}/{project}/{} at {}", run.id, self.client.url());
        self.stream_path =
            format!("/files/{}/{}/{}/file_stream", escaped(&entity), escaped(&project), escaped(&run.id));
        self.earlier_rows = bucket["historyLineCount"].as_u64().unwrap_or(0) as usize;
        self.summary.clear();
        self.waiting.clear();
        self.last_request = None;
        Ok(location)
    }

    fn has(&self, row: &Row) -> bool {
        row.index < self.earlier_rows
    }

    fn send(&mut self, rows: &[Row]) -> io::Result<()> {
        for row in rows {
            let history = self.run.history(row);
            // The server's last row is sent to its place again, since a resume may have made up its scores.
            let may_have_grown = row.index + 1 == self.earlier_rows && row.step == self.run.tracked.resumed_after;
            if !self.has(row) || may_have_grown {
                if self.waiting.is_empty() {
                    self.offset = row.index;
                }
                self.waiting.push(json!(history).to_string());
            }
            self.summary.extend(history);
            self.summary.insert("_wandb".to_owned(), json!({ "runtime": row.seconds }));
        }
        let pause = if self.waiting.is_empty() { HEARTBEAT } else { BATCHING_TIME };
        if self.waiting.len() >= BATCH_ROWS || self.last_request.is_none_or(|time| time.elapsed() >= pause) {
            self.send_waiting()?;
        }
        Ok(())
    }

    fn finish(&mut self, status: RunStatus) -> io::Result<()> {
        if !self.waiting.is_empty() {
            self.send_waiting()?;
        }
        self.post(&self.stream_path, &json!({ "complete": true, "exitcode": exit_code(status) })).map(drop)
    }
}
