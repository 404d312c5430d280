//! A signal leaves a checkpoint, and a suspended rank is the only one that is blamed.

use super::*;

const ENDLESS: &str = "finetune --model smollm2 --data chat.jsonl --output out --max-steps 1000000";

/// `hasten` with these arguments, behind a command such as `nohup`.
fn behind(scratch: &Scratch, wrapper: &[&str], arguments: &str) -> Child {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(env!("CARGO_BIN_EXE_hasten")).args(arguments.split(' ')).current_dir(&scratch.0);
    spawn(command.envs([("HASTEN_DEVICE", "cpu"), ("OMP_NUM_THREADS", "1")]))
}

/// Two workers that leave their process ids in files. Rank 1 runs the script `rank_1` first.
fn launch(scratch: &Scratch, flags: &str, rank_1: &str) -> (Child, [Pid; 2]) {
    scratch.write("worker.sh", format!("echo $$ > pid$RANK; exec {} {ENDLESS}", env!("CARGO_BIN_EXE_hasten")));
    let mut command = scratch.hasten(&format!("launch --cpu --num_processes 2 {flags} sh -c"));
    let mut launcher = spawn(command.arg(format!("if [ $RANK = 1 ]; then {rank_1}; fi; exec sh worker.sh")));
    scratch.wait_for_steps("out", 2, &mut launcher);
    let pid = |file| std::fs::read_to_string(scratch.path(file)).unwrap().trim().parse().ok().and_then(Pid::from_raw);
    (launcher, ["pid0", "pid1"].map(|file| pid(file).unwrap()))
}

#[track_caller]
fn assert_last_step_is_saved(scratch: &Scratch) {
    let step = scratch.metric("out", "step").len();
    assert!(scratch.path(format!("out/checkpoints/step-{step}")).is_dir());
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_hangup_saves_unless_the_job_is_under_nohup() {
    for processes in [1, 2] {
        let arguments = format!("{ENDLESS} --num-processes {processes}");
        let scratch = Scratch::new();
        // The tests themselves may be under `nohup`.
        let mut job = behind(&scratch, &["env", "--default-signal=HUP"], &arguments);
        scratch.wait_for_steps("out", 2, &mut job);
        signal(&job, Signal::HUP);
        ended(job).ends(129, &["was stopped by SIGHUP"]);
        assert_last_step_is_saved(&scratch);

        let scratch = Scratch::new();
        let mut job = behind(&scratch, &["nohup"], &arguments);
        scratch.wait_for_steps("out", 2, &mut job);
        signal(&job, Signal::HUP);
        scratch.wait_for_steps("out", 20, &mut job);
        signal(&job, Signal::TERM);
        ended(job).ends(143, &["was stopped by SIGTERM"]);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn the_launcher_waits_for_a_save_beyond_its_usual_grace() {
    let scratch = Scratch::new();
    // In a session of its own, rank 1 stays suspended when the launcher wakes its workers, and so delays the save.
    // Its wrapper fails at once, as mpirun does.
    let (launcher, [_, slow]) = launch(&scratch, "", "trap 'exit 1' TERM; setsid sh worker.sh & wait");
    rustix::process::kill_process(slow, Signal::STOP).unwrap();
    signal(&launcher, Signal::TERM);
    std::thread::sleep(Duration::from_secs(33));
    rustix::process::kill_process(slow, Signal::CONT).unwrap();
    ended(launcher).ends(143, &["the checkpoint is in"]);
    assert_last_step_is_saved(&scratch);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn no_error_blames_the_rank_that_waited_for_a_suspended_one() {
    for (frozen, other) in [(0, 1), (1, 0)] {
        let scratch = Scratch::new();
        let (launcher, pids) = launch(&scratch, "--timeout 12", "true");
        rustix::process::kill_process(pids[frozen], Signal::STOP).unwrap();
        let stderr = ended(launcher).ends(1, &[&format!("error: rank {frozen} did not complete"), "SIGSTOP"]).stderr;
        assert!(!stderr.contains(&format!("rank {other}")), "{stderr}");
    }
}
