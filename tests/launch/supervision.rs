//! However a job ends, its status is told and none of its processes is left.

use std::os::unix::process::CommandExt;

use super::*;

/// Each worker has a child, one that has left its session and its parent, and one of those that ignores requests.
const FAMILY: &str = "sleep 600 & echo $! >> pids
    (setsid sleep 600 & echo $! >> pids)
    (setsid sh -c 'trap \"\" TERM INT HUP; echo $$ >> pids; exec sleep 600' &)
    echo $$ >> pids";
const FLAGS: &str = "--num_processes 2 --shutdown_timeout 0.5";

#[track_caller]
fn assert_all_gone(pids: &[String]) {
    assert_eq!(pids.iter().filter(|pid| state(pid).is_some()).collect::<Vec<_>>(), Vec::<&String>::new());
}

#[test]
fn a_crash_stops_the_rest_and_comes_back_with_its_status_and_its_last_words() {
    let site = Site::new();
    let script = format!(
        "{FAMILY}; until [ $(wc -l < pids) = 8 ]; do sleep 0.02; done
         [ $RANK = 1 ] && seq 100 >&2 && echo 'ValueError: my error' >&2 && exit 7
         trap 'seq 40 >&2; exit 1' TERM; wait"
    );
    let stderr = site.run(FLAGS, &script).with(7, &[]).stderr;
    let end: Vec<_> = stderr.lines().rev().take(12).collect();
    assert!(
        end[0].contains("my error")
            && end[10].starts_with("error: rank 1 (process")
            && end[10].contains("exit status 7"),
        "{stderr}"
    );
    assert_all_gone(&site.lines("pids", 8));
    Site::new()
        .run("--num_processes 2", "[ $RANK = 0 ] && kill -SEGV $$; sleep 600")
        .with(139, &["rank 0", "killed by SIGSEGV"]);
}

#[test]
fn a_signal_reaches_the_workers_and_those_that_stay_are_killed() {
    for (sent, name, status) in [(Signal::INT, "INT", 130), (Signal::TERM, "TERM", 143), (Signal::HUP, "HUP", 129)] {
        let site = Site::new();
        let launcher =
            site.start(FLAGS, &format!("trap 'echo {name} >> got' {name}; {FAMILY}; while :; do sleep 0.05; done"));
        let pids = site.lines("pids", 8);
        signal(&launcher, sent);
        Ended::of(launcher).with(status, &["did not stop in time", &format!("stopped by SIG{name}")]);
        assert_all_gone(&pids);
        assert_eq!(site.lines("got", 2), [name; 2]);
    }
}

#[test]
fn killing_the_launcher_its_whole_group_or_its_keeper_leaves_nothing() {
    for target in ["launcher", "group", "keeper"] {
        let site = Site::new();
        let script = format!("trap '' TERM; echo $PPID >> keeper; {FAMILY}; while :; do sleep 0.05; done");
        let launcher = site.shell(FLAGS, &script).process_group(0).spawn().unwrap();
        let (pids, keeper) = (site.lines("pids", 8), site.lines("keeper", 2).remove(0));
        match target {
            "launcher" => signal(&launcher, Signal::KILL),
            "group" => rustix::process::kill_process_group(Pid::from_child(&launcher), Signal::KILL).unwrap(),
            _ => rustix::process::kill_process(Pid::from_raw(keeper.parse().unwrap()).unwrap(), Signal::KILL).unwrap(),
        }
        // The keeper holds the output open until it is done.
        assert_eq!(Ended::of(launcher).status, (target == "keeper").then_some(137));
        assert_all_gone(&pids);
        wait_until("the keeper's end", || state(&keeper).is_none());
    }
}

#[test]
fn a_job_that_succeeds_leaves_nothing_of_its_own_and_spares_what_was_there_before() {
    let site = Site::new();
    let script = format!("{FAMILY}; until [ $(wc -l < pids) = 8 ]; do sleep 0.02; done");
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        &format!("sleep 600 >&- 2>&- & echo $! > stranger; exec \"$0\" launch --cpu {FLAGS} sh -c \"$1\""),
    ]);
    assert!(shell.args([env!("CARGO_BIN_EXE_hasten"), &script]).current_dir(&site.folder).status().unwrap().success());
    assert_all_gone(&site.lines("pids", 8));
    let stranger = site.lines("stranger", 1).remove(0);
    assert!(state(&stranger).is_some());
    rustix::process::kill_process(Pid::from_raw(stranger.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
}

#[test]
fn the_rank_that_failed_is_named_and_not_the_one_that_lost_it_and_ended_first() {
    let script = "if [ $RANK = 0 ]; then echo 'RuntimeError: [gloo/pair.cc] Connection closed by peer' >&2; touch lost; exit 1; fi
        until [ -f lost ]; do sleep 0.02; done; sleep 0.2; echo 'KeyError' >&2; exit 5";
    Site::new().run("--num_processes 2", script).with(5, &["error: rank 1"]);
    let download = script.replace("RuntimeError: [gloo/pair.cc]", "ConnectionError:");
    Site::new().run("--num_processes 2", &download).with(1, &["error: rank 0"]);
}

#[test]
fn a_reader_that_has_stalled_keeps_no_worker_alive_and_hides_no_last_words() {
    let site = Site::new();
    let mut launcher = site.start(FLAGS, "trap '' TERM; seq 20000 >&2 & echo $$ >> pids; yes >&2");
    let pids = site.lines("pids", 2);
    signal(&launcher, Signal::TERM);
    assert_eq!(launcher.wait().unwrap().code(), Some(143));
    assert_all_gone(&pids);

    let site = Site::new();
    let launcher = site.start("", "echo $$ > pid; seq 22000 >&2; echo 'my error' >&2; exit 7");
    let pid = site.lines("pid", 1).remove(0);
    wait_until("the worker's end", || !Path::new("/proc").join(&pid).exists());
    assert!(Ended::of(launcher).with(7, &[]).stderr.ends_with("  22000\n  my error\n"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn what_a_wrapper_started_has_the_whole_grace_even_if_the_signal_killed_the_wrapper_first() {
    let site = Site::new();
    let saver =
        "trap 'trap \"\" TERM; sleep 5.5; touch saved; exit' TERM; echo $$ >> pids; while :; do sleep 0.05; done";
    site.write("saver.sh", saver);
    let launcher =
        site.start("--num_processes 2", "[ $RANK = 1 ] && echo $$ > first && exec sleep 600; sh saver.sh; true");
    let (first, _) = (site.lines("first", 1).remove(0), site.lines("pids", 1));
    rustix::process::kill_process(Pid::from_raw(first.parse().unwrap()).unwrap(), Signal::TERM).unwrap();
    signal(&launcher, Signal::TERM);
    Ended::of(launcher).with(143, &["stopped by SIGTERM"]);
    assert!(site.path("saved").exists());
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_save_that_hangs_is_ended_by_a_second_signal_a_kill_or_a_limit() {
    let script = "trap '' INT TERM; exec 9< $HASTEN_SAVE_LOCK; flock --shared 9; echo $HASTEN_SAVE_LOCK > lock
        echo $$ > pid; exec sleep 600";
    for (flags, second) in [("", Signal::INT), ("", Signal::KILL), ("--signal_timeout 0.5", Signal::WINCH)] {
        let site = Site::new();
        let launcher = site.start(flags, script);
        let pid = site.lines("pid", 1).remove(0);
        signal(&launcher, Signal::TERM);
        wait_until("the worker's end", || {
            signal(&launcher, second);
            state(&pid).is_none()
        });
        assert!(Ended::of(launcher).stderr.contains("did not stop in time"));
        assert!(!Path::new(&site.lines("lock", 1)[0]).exists());
    }
}

#[test]
fn restarts_start_every_worker_again_up_to_the_limit() {
    let script = "echo $TORCHELASTIC_RESTART_COUNT >> starts; until [ $(grep -c $TORCHELASTIC_RESTART_COUNT starts) = 2 ]; do sleep 0.02; done
        [ $TORCHELASTIC_RESTART_COUNT = 2 ] || { [ $RANK = 1 ] && exit 3; sleep 600; }";
    let site = Site::new();
    site.run("--num_processes 2 --max-restarts 2", script).with(0, &["restart 2 of 2"]);
    assert_eq!(site.lines("starts", 6).concat(), "001122");
    Site::new().run("--num_processes 2 --max_restarts 1", script).with(3, &["restart 1 of 1", "error: rank 1"]);
}

#[test]
fn notices_and_suspension_pass_through_a_second_interrupt_kills_and_nohup_holds() {
    let site = Site::new();
    let script =
        "trap 'echo USR1 >> got' USR1; trap 'echo INT >> got' INT; echo $$ > pid; while :; do sleep 0.05; done";
    let mut nohup = Command::new("nohup");
    nohup
        .args([env!("CARGO_BIN_EXE_hasten"), "launch", "--cpu", "--shutdown_timeout=600", "sh", "-c", script])
        .process_group(0);
    let launcher = nohup.current_dir(&site.folder).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let pid = site.lines("pid", 1).remove(0);
    signal(&launcher, Signal::HUP);
    signal(&launcher, Signal::USR1);
    site.lines("got", 1);
    signal(&launcher, Signal::TSTP);
    wait_until("the suspension", || state(&pid) == Some('T') && state(&launcher.id().to_string()) == Some('T'));
    signal(&launcher, Signal::CONT);
    wait_until("the second interrupt", || {
        signal(&launcher, Signal::INT);
        state(&pid).is_none()
    });
    assert_eq!(site.lines("got", 2), ["USR1", "INT"]);
    Ended::of(launcher).with(130, &[]);
}

#[test]
fn jobs_that_start_at_once_hold_ports_of_their_own_and_a_busy_one_is_refused() {
    let site = Site::new();
    let script = "echo $MASTER_PORT >> ports; until [ -f done ]; do sleep 0.02; done";
    let launchers =
        ["", "--main_process_port 0"].repeat(4).into_iter().map(|flags| site.start(flags, script)).collect::<Vec<_>>();
    let ports: std::collections::BTreeSet<_> = site.lines("ports", 8).into_iter().collect();
    assert_eq!(ports.len(), 8);

    // No worker listens on the first yet, and the other is a stranger's.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for port in [ports.first().unwrap().clone(), listener.local_addr().unwrap().port().to_string()] {
        site.run(&format!("--master_port {port}"), "touch started")
            .with(2, &[&format!("cannot use port {port}"), "--main_process_port"]);
    }
    site.write("done", "");
    assert!(
        launchers.into_iter().all(|launcher| Ended::of(launcher).status == Some(0)) && !site.path("started").exists()
    );
}
