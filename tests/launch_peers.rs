//! `hasten launch` with what we did not write: accelerate, Trainer, torch.distributed, Open MPI and a real network.
//!
//! `PEER_PYTHON` names a Python that has the packages in `.ci/requirements.txt`. It needs `mpirun` and `ip`, and the
//! right to make network and mount namespaces. `LAUNCH_CONFIGS` may name a folder of more configs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

const HASTEN: &str = env!("CARGO_BIN_EXE_hasten");
const DISTRIBUTED: &str = "tests/python/workers/with_distributed.py";

fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).env("PYTHON_EXEC", std::env::var_os("PEER_PYTHON").unwrap());
    // No default config, and no real GPU.
    command.envs([("HF_HOME", env!("CARGO_TARGET_TMPDIR")), ("CUDA_VISIBLE_DEVICES", "")]);
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn launch(arguments: &str) -> Child {
    command(HASTEN, &format!("launch {arguments}")).spawn().unwrap()
}

/// Each line of stdout that is JSON, and stderr.
#[track_caller]
fn ended(process: Child, status: i32) -> (Vec<Value>, String) {
    let output = process.wait_with_output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert_eq!(output.status.code(), Some(status), "{stdout}{stderr}");
    (stdout.lines().filter_map(|line| serde_json::from_str(line).ok()).collect(), stderr.into_owned())
}

/// What each of two ranks printed, which must be the same.
#[track_caller]
fn of_two_ranks(launcher: Child) -> Value {
    let (mut lines, _) = ended(launcher, 0);
    assert!(lines.len() == 2 && lines[0] == lines[1] && lines[0]["ranks"] == json!([0, 1]), "{lines:?}");
    lines.remove(0)
}

#[test]
fn unmodified_accelerate_and_trainer_scripts_get_a_real_job_on_the_cpu() {
    for flags in ["--cpu --num_processes 2", "--nproc_per_node 2"] {
        assert_eq!(
            of_two_ranks(launch(&format!("{flags} tests/python/workers/with_accelerator.py")))["type"],
            "MULTI_CPU"
        );
    }
    assert_eq!(of_two_ranks(launch("--cpu --num_processes 2 tests/python/workers/with_trainer.py"))["steps"], 2);
    let (alone, _) = ended(launch("tests/python/workers/with_trainer.py"), 0);
    assert_eq!((&alone[0]["ranks"], &alone[0]["steps"]), (&json!([0]), &json!(4)));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn eight_jobs_at_once_each_form_their_own_group() {
    let jobs: Vec<_> = (0..8).map(|job| launch(&format!("--cpu --num_processes 2 {DISTRIBUTED} {job}"))).collect();
    for (job, launcher) in jobs.into_iter().enumerate() {
        assert_eq!(of_two_ranks(launcher)["jobs"], json!([job.to_string(), job.to_string()]));
    }
}

#[test]
fn a_scripts_own_error_ends_the_output_and_not_its_peers() {
    let (_, stderr) = ended(launch(&format!("--cpu --num_processes 3 {DISTRIBUTED} job 1")), 1);
    let end: Vec<_> = stderr.lines().rev().take(15).collect();
    assert!(
        ["error: rank 1", "the script's own error"].iter().all(|words| end.iter().any(|line| line.contains(words))),
        "{stderr}"
    );
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_job_runs_under_mpirun_and_is_handed_to_it() {
    for (tasks, flags) in [(2, ""), (1, "--num_processes 2")] {
        let arguments =
            format!("--oversubscribe --host localhost:2 -n {tasks} {HASTEN} launch --cpu {flags} {DISTRIBUTED} job");
        of_two_ranks(command("mpirun", &arguments).spawn().unwrap());
    }
    let hosts = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&hosts, "localhost slots=2\n").unwrap();
    let flags = format!("--cpu --num_processes 2 --mpirun_hostfile {}", hosts.path().display());
    of_two_ranks(launch(&format!("{flags} tests/python/workers/with_accelerator.py")));
    let failing = command(HASTEN, &format!("launch {flags} sh -c"))
        .arg("[ $OMPI_COMM_WORLD_RANK = 1 ] && exit 7; sleep 600")
        .spawn();
    assert!(ended(failing.unwrap(), 7).1.contains("error: rank 1"));
}

/// Two network namespaces with a link between them.
struct TwoMachines([String; 2]);

impl TwoMachines {
    fn new(name: &str) -> Self {
        let machines = Self([0, 1].map(|rank| format!("hasten-test-{}-{name}-{rank}", std::process::id())));
        let [first, second] = &machines.0;
        Self::ip(&format!("netns add {first}"));
        Self::ip(&format!("netns add {second}"));
        Self::ip(&format!("-n {first} link add wire type veth peer name wire netns {second}"));
        for (rank, name) in machines.0.iter().enumerate() {
            for step in
                [&format!("address add 10.213.0.{}/24 dev wire", rank + 1), "link set wire up", "link set lo up"]
            {
                Self::ip(&format!("-n {name} {step}"));
            }
        }
        machines
    }

    fn ip(arguments: &str) {
        ended(command("ip", arguments).spawn().unwrap(), 0);
    }

    /// The bytes that have crossed the link, in both directions.
    fn bytes_between(&self) -> f64 {
        let count = |direction: &str| {
            let arguments = format!("netns exec {} cat /sys/class/net/wire/statistics/{direction}_bytes", self.0[0]);
            ended(command("ip", &arguments).spawn().unwrap(), 0).0[0].as_f64().unwrap()
        };
        count("rx") + count("tx")
    }

    fn launch(&self, rest: &str) -> [Child; 2] {
        let flags = "--cpu --num_machines 2 --main_process_ip 10.213.0.1";
        [0, 1].map(|rank| {
            let arguments = format!("netns exec {} {HASTEN} launch {flags} --machine_rank {rank} {rest}", self.0[rank]);
            command("ip", &arguments).spawn().unwrap()
        })
    }
}

impl Drop for TwoMachines {
    fn drop(&mut self) {
        for name in &self.0 {
            let _ = command("ip", &format!("netns delete {name}")).output();
        }
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn two_machines_form_one_job_and_end_it_when_their_link_is_cut() {
    let machines = TwoMachines::new("python");
    for launcher in machines.launch(&format!("--num_processes 4 {DISTRIBUTED} job")) {
        let (lines, _) = ended(launcher, 0);
        assert!(lines.len() == 2 && lines.iter().all(|line| line["ranks"] == json!([0, 1, 2, 3])), "{lines:?}");
    }
    for launcher in machines.launch("--num_processes 2 hasten test --json") {
        assert!(
            ended(launcher, 0).0[0]["checks"][0]["detail"].as_str().unwrap().ends_with("over gloo among 2 processes")
        );
    }

    let script = tempfile::Builder::new().suffix(".py").tempfile().unwrap();
    std::fs::write(
        &script,
        "import subprocess, time\nsubprocess.run('ip link set wire down', shell=True)\ntime.sleep(600)",
    )
    .unwrap();
    for launcher in machines.launch(&format!("--num_processes 2 --timeout 5 {}", script.path().display())) {
        assert!(ended(launcher, 1).1.contains("is gone, or cannot be reached"));
    }
}

const FINETUNE: &str =
    "finetune --model tests/fixtures/qwen3 --data samples/chat.jsonl --batch-size 5 --lr 0.01 --json";

/// Asserts that a job has printed one report, with the last loss of a process that trains alone.
#[track_caller]
fn assert_trains_as_one(reports: &[Value]) {
    let output = tempfile::tempdir().unwrap();
    let (alone, _) = ended(command(HASTEN, FINETUNE).arg("--output").arg(output.path()).spawn().unwrap(), 0);
    let loss = |reports: &[Value]| reports[0]["loss"].as_f64().unwrap();
    assert!(
        reports.len() == 1 && reports[0]["processes"] == 2 && (loss(reports) / loss(&alone) - 1.0).abs() < 1e-5,
        "{reports:?}"
    );
}

#[test]
fn mpirun_starts_hastens_own_workers_with_no_launcher() {
    let output = tempfile::tempdir().unwrap();
    let mut mpirun =
        command("mpirun", &format!("--oversubscribe --host localhost:2 -n 2 {HASTEN} {FINETUNE} --shard full"));
    assert_trains_as_one(&ended(mpirun.arg("--output").arg(output.path()).spawn().unwrap(), 0).0);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn two_machines_train_as_one_process_and_stop_when_their_link_is_cut() {
    let (machines, scratch) = (TwoMachines::new("hasten"), tempfile::tempdir().unwrap());
    let job = format!("hasten {FINETUNE} --shard full --overwrite --output {}", scratch.path().display());
    let [first, second] = machines.launch(&format!("--num_processes 2 {job} --save-every 2"));
    assert_trains_as_one(&[ended(first, 0).0, ended(second, 0).0].concat());

    // The first job's steps must not pass for the second's.
    std::fs::remove_file(scratch.path().join("metrics.jsonl")).unwrap();
    let launchers = machines.launch(&format!("--num_processes 2 --timeout 10 {job} --max-steps 1000000"));
    while std::fs::read_to_string(scratch.path().join("metrics.jsonl")).unwrap_or_default().lines().count() < 10 {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    TwoMachines::ip(&format!("-n {} link set wire down", machines.0[1]));
    for (machine, launcher) in launchers.into_iter().enumerate() {
        let (_, stderr) = ended(launcher, 1);
        // The worker and its launcher notice at about the same time.
        let names = [format!("rank {} did not complete", 1 - machine), format!("machine {} is gone", 1 - machine)];
        assert!(names.iter().any(|name| stderr.contains(name)), "{stderr}");
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn with_hybrid_sharding_two_machines_exchange_the_bytes_that_the_plan_says() {
    let machines = TwoMachines::new("hybrid");
    let scratch = tempfile::tempdir().unwrap();
    // An adapter of a great rank makes the gradients outweigh the job's small talk.
    let job = format!("{FINETUNE} --lora-rank 4096 lr=1e-5 --overwrite --output {}", scratch.path().display());
    let report = |options: &str| ended(command(HASTEN, &format!("{job} {options}")).spawn().unwrap(), 0).0.remove(0);
    let hybrid = "--use_fsdp --fsdp_sharding_strategy HYBRID_SHARD";
    let train = |steps: usize| {
        let before = machines.bytes_between();
        let [first, second] = machines.launch(&format!("--num_processes 4 {hybrid} hasten {job} --max-steps {steps}"));
        let reports = [ended(first, 0).0, ended(second, 0).0].concat();
        (machines.bytes_between() - before, reports[0]["loss"].as_f64().unwrap())
    };
    let (in_two_steps, _) = train(2);
    let (in_six_steps, loss) = train(6);
    assert!((loss / report("--max-steps 6")["loss"].as_f64().unwrap() - 1.0).abs() < 1e-4);

    let plan = report("--dry-run --num-processes 4 --num-machines 2 --shard-group-size 2");
    let planned = plan["traffic_between_machines"].as_f64().unwrap();
    let measured = (in_six_steps - in_two_steps) / 4.0;
    assert!((measured / planned - 1.0).abs() < 0.05, "{measured} bytes a step, and {planned} in the plan");
}

#[test]
fn a_full_disk_costs_neither_the_checkpoint_nor_the_run() {
    // There is room for one checkpoint and the model, and not for two checkpoints.
    let script = format!(
        "mount -t tmpfs -o size=248k none $1 && {HASTEN} {FINETUNE} --num-processes 2 --save-every 1 --keep-checkpoints 2 \
         --output $1 >&2 && [ $(ls -A $1/checkpoints) = step-1 ] && mount -o remount,size=1m $1 && \
         rm $1/model.safetensors && {HASTEN} {FINETUNE} --num-processes 2 --resume --output $1"
    );
    let disk = tempfile::tempdir().unwrap();
    let (reports, stderr) =
        ended(command("unshare", "--mount sh -c").args([&script, "sh"]).arg(disk.path()).spawn().unwrap(), 0);
    let words = ["checkpoints may need", "step 2 could not be saved", "No space left", "Resuming after step 1"];
    assert!(words.iter().all(|words| stderr.contains(words)), "{stderr}");
    assert_trains_as_one(&reports);
}

/// The configs that `finetune` refuses, each with its reason. It must accept every other.
const REFUSED_CONFIGS: &[(&str, &str)] = &[
    ("CarperAI__trlx__default_accelerate_config.yaml", "cannot read the DeepSpeed"),
    ("pacman100__LLM-Workshop__ds_config_z3_lora.json", "zero_quantized"),
];

/// Our own configs, and those in `LAUNCH_CONFIGS`.
fn configs() -> Vec<PathBuf> {
    let public = std::env::var_os("LAUNCH_CONFIGS").map(PathBuf::from);
    if public.is_none() {
        // `eprintln` would be captured.
        hasten::torch::note("LAUNCH_CONFIGS is not set, so only tests/configs is tried");
    }
    let mut configs = Vec::new();
    for folder in ["tests/configs".into()].into_iter().chain(public) {
        let files = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        let files: Vec<_> = files.filter(|path| !path.ends_with("SOURCES.tsv")).collect();
        assert!(!files.is_empty(), "{} has no config", folder.display());
        configs.extend(files);
    }
    configs
}

#[test]
fn every_config_drives_finetune_or_is_refused_for_a_key() {
    for path in configs() {
        let (text, mut finetune) = (std::fs::read_to_string(&path).unwrap(), command(HASTEN, FINETUNE));
        if text.contains("distributed_type") {
            let plan = "launch --dry-run --json --main_process_ip 127.0.0.1 --config_file";
            let (plans, _) = ended(command(HASTEN, plan).arg(&path).arg("true").spawn().unwrap(), 0);
            let variables = plans[0]["workers"][0]["env"].as_object().unwrap();
            finetune.envs(variables.iter().map(|(name, value)| (name, value.as_str().unwrap())));
        } else {
            finetune.arg("--deepspeed").arg(&path).arg("--num-processes=2");
        }
        let output = finetune.args(["--dry-run", "--device=cpu", "--precision=bf16"]).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        let (status, words) = match REFUSED_CONFIGS.iter().find(|(name, _)| path.ends_with(name)) {
            Some((_, reason)) => (2, *reason),
            None => (0, ""),
        };
        assert!(output.status.code() == Some(status) && stderr.contains(words), "{}: {stderr}", path.display());
    }
}

/// Each is explained in `docs/launch-variables.md`.
const DIFFERENCES: &[&str] = &[
    "ACCELERATE_USE_CPU",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH",
    "FSDP_BACKWARD_PREFETCH",
    "KMP_AFFINITY",
    "KMP_BLOCKTIME",
    "MASTER_PORT",
    "OMP_NUM_THREADS",
    "PARALLELISM_CONFIG_SP_SEQ_LENGTH",
];

/// The names whose values differ, among accelerate's and those of ours that its workers would read.
fn differences(ours: &Value, theirs: &Value) -> BTreeSet<String> {
    let is_read = |name: &&String| {
        ["ACCELERATE_", "FSDP_", "MEGATRON_", "PARALLELISM_"].iter().any(|start| name.starts_with(start))
    };
    let names = theirs.as_object().unwrap().keys().chain(ours.as_object().unwrap().keys().filter(is_read));
    let value = |variables: &Value, name: &str| {
        let text = variables[name].as_str()?.replace("True", "true").replace("False", "false");
        Some(if name.starts_with("ACCELERATE_FP8") && text == "true" { "1".to_owned() } else { text })
    };
    names.filter(|name| value(ours, name) != value(theirs, name)).cloned().collect()
}

#[test]
fn every_config_gives_accelerates_variables_but_for_the_documented_differences() {
    let written = tempfile::tempdir().unwrap();
    for name in ["default.yaml", "default.json"] {
        ended(command(HASTEN, "config default --config_file").arg(written.path().join(name)).spawn().unwrap(), 0);
    }
    let files = std::fs::read_dir(written.path()).unwrap().map(|entry| entry.unwrap().path()).chain(configs());
    let is_config = |path: &PathBuf| std::fs::read_to_string(path).unwrap().contains("distributed_type");
    let configs: Vec<_> = files.filter(is_config).collect();
    let mut python = command(std::env::var_os("PEER_PYTHON").unwrap(), "tests/python/accelerate_variables.py");
    let (theirs, _) = ended(python.args(&configs).env_remove("PYTHONPATH").spawn().unwrap(), 0);
    assert_eq!(theirs.len(), configs.len());

    let mut unexplained = BTreeMap::new();
    for (config, theirs) in configs.iter().zip(theirs) {
        assert!(
            theirs["refusal"].is_null() || !config.starts_with(written.path()),
            "accelerate cannot read ours: {theirs}"
        );
        let plan = |flags: &str| {
            command(HASTEN, &format!("launch --dry-run --json {flags} --config_file"))
                .arg(config)
                .arg("true")
                .env_remove("PYTHONPATH")
                .output()
                .unwrap()
        };
        let mut ours = plan("");
        if String::from_utf8_lossy(&ours.stderr).contains("needs the address of machine 0") {
            ours = plan("--main_process_ip 127.0.0.1");
        }
        assert!(ours.status.success(), "{}: {}", config.display(), String::from_utf8_lossy(&ours.stderr));
        let worker = serde_json::from_slice::<Value>(&ours.stdout).unwrap()["workers"][0].take();
        // Under mpirun, each launcher that it starts sets the variables.
        if theirs["refusal"].is_null() && !worker["rank"].is_null() {
            let mut names = differences(&worker["env"], &theirs["variables"]);
            names.retain(|name| !DIFFERENCES.contains(&name.as_str()));
            unexplained.extend((!names.is_empty()).then_some((config, names)));
        }
    }
    assert_eq!(unexplained, BTreeMap::new());
    let manual = std::fs::read_to_string("docs/launch-variables.md").unwrap();
    assert_eq!(DIFFERENCES.iter().find(|name| !manual.contains(*name)), None);
}
