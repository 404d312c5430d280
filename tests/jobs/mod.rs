//! Running a test again in a child for each rank of a job.

use std::process::{Command, Stdio};

use hasten::Settings;

use crate::ports;

/// Runs `body` in one job after another, each of which is its size and then variables. They share a scratch folder.
pub(crate) fn in_jobs(jobs: &[&str], body: impl FnOnce(Settings)) {
    if std::env::var_os("SCRATCH").is_some() {
        return body(Settings::from_env().unwrap());
    }
    let scratch = tempfile::tempdir().unwrap();
    for job in jobs {
        let (size, variables) = job.split_once(' ').unwrap_or((job, ""));
        let port = ports::free_port();
        let start = |rank: usize| {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child
                .args(["--include-ignored", "--exact", std::thread::current().name().unwrap()])
                .env("SCRATCH", scratch.path());
            child.envs([("WORLD_SIZE", size), ("RANK", &rank.to_string()), ("LOCAL_RANK", &rank.to_string())]);
            child.envs([("MASTER_PORT", port.as_str()), ("OMP_NUM_THREADS", "1"), ("HASTEN_TIMEOUT", "240")]);
            child.envs([("HASTEN_DEVICE", "cpu"), ("HASTEN_PRECISION", "fp32")]);
            child.envs(variables.split(' ').filter_map(|word| word.split_once('=')));
            child.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let children: Vec<_> = (0..size.parse().unwrap()).map(start).collect();
        let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
        let texts: Vec<_> = outputs
            .iter()
            .map(|it| String::from_utf8_lossy(&[&it.stdout[..], &it.stderr].concat()).into_owned())
            .collect();
        let has_passed =
            outputs.iter().zip(&texts).all(|(output, text)| output.status.success() && text.contains("ok. 1 passed"));
        assert!(has_passed, "in the job {job}:\n{}", texts.join("\n----\n"));
    }
}
