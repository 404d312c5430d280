//! `hasten setup` on a cold cache. Scripts stand in for the compiler and pip, so that a test can stall or count them.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::*;

/// A machine with an empty cache, and only these programs on its path.
struct Machine(Scratch);

impl Machine {
    fn with(programs: &[&str]) -> Self {
        let scratch = Scratch::new();
        std::fs::create_dir(scratch.path("bin")).unwrap();
        for program in programs {
            let stand_in = project("tests/cli/stand-ins").join(program);
            std::os::unix::fs::symlink(stand_in, scratch.path("bin").join(program)).unwrap();
        }
        Self(scratch)
    }

    fn command(&self, arguments: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = hasten();
        command
            .args(arguments.split(' '))
            .env_clear()
            .env("HASTEN_DEVICE", "cpu")
            .envs(std::env::home_dir().map(|home| ("HOME", home)));
        command.envs(
            ["bin", "cache", "calls"]
                .into_iter()
                .zip(["PATH", "HASTEN_CACHE", "CALLS"])
                .map(|(file, variable)| (variable, self.0.path(file))),
        );
        command.env("REAL_PATH", std::env::var_os("PATH").unwrap());
        command.envs([("TORCH", "torch"), ("BRIDGE", "bridge")].map(|(name, key)| (name, working(key))));
        command.envs(variables.iter().copied());
        command
    }

    fn setup(&self, variables: &[(&str, &str)]) -> Outcome {
        self.run("setup --json", variables)
    }

    fn run(&self, arguments: &str, variables: &[(&str, &str)]) -> Outcome {
        Outcome::of(&mut self.command(arguments, variables))
    }

    fn calls(&self) -> String {
        std::fs::read_to_string(self.0.path("calls")).unwrap_or_default().replace('\n', " ")
    }

    /// Kills a setup and its child once the stand-in has written half of its output.
    fn kill_during(&self, stage: &str) {
        let before = self.calls().len();
        let mut setup =
            self.command("setup", &[(stage, "hang")]).process_group(0).stderr(Stdio::null()).spawn().unwrap();
        let deadline = Instant::now() + Duration::from_mins(2);
        while !self.calls()[before..].contains("hanging") && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        rustix::process::kill_process_group(rustix::process::Pid::from_child(&setup), rustix::process::Signal::KILL)
            .unwrap();
        setup.wait().unwrap();
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn four_at_once_on_a_cold_cache_install_once_compile_once_and_all_succeed() {
    let machine = Machine::with(&["python3", "c++"]);
    let reports = std::thread::scope(|scope| {
        let start = |_| scope.spawn(|| machine.setup(&[("COMPILE", "real")]).json());
        [0; 4].map(start).map(|setup| setup.join().unwrap())
    });
    assert_eq!(machine.calls(), "install compile compile ", "the bridge and the groups");
    assert!(reports.iter().all(|report| *report == reports[0]));
    assert!(Path::new(reports[0]["bridge"].as_str().unwrap()).starts_with(machine.0.path("cache")));
}

#[test]
fn a_killed_install_and_a_killed_compile_are_done_again_and_swept_away() {
    let machine = Machine::with(&["python3", "c++"]);
    machine.kill_during("INSTALL");
    machine.kill_during("COMPILE");
    machine.setup(&[]).ends(0, &["Compiling the bridge"]);
    assert_eq!(machine.calls(), "install hanging install compile hanging compile compile ");
    let mut entries = std::fs::read_dir(machine.0.path("cache")).unwrap().map(Result::unwrap);
    assert!(entries.all(|entry| !entry.file_name().to_string_lossy().contains("partial")));
}

#[test]
fn a_warm_cache_needs_no_compiler_no_python_and_no_network() {
    let machine = Machine::with(&["python3", "c++"]);
    let cold = machine.setup(&[]).ends(0, &["Installing PyTorch"]).json();
    std::fs::remove_dir_all(machine.0.path("bin")).unwrap();
    let warm = machine.setup(&[("HASTEN_OFFLINE", "1")]);
    assert_eq!(warm.stderr, "");
    assert_eq!(warm.json(), cold);
}

#[test]
fn what_is_missing_is_named_with_its_remedy() {
    Machine::with(&["c++"]).setup(&[]).ends(1, &["no python3", "apt install python3"]);
    let no_compiler = Machine::with(&["python3"]);
    no_compiler.setup(&[]).ends(1, &["no C++ compiler", "apt install g++"]);
    assert_eq!(no_compiler.calls(), "", "the download came first");

    let machine = Machine::with(&["python3", "c++"]);
    machine.setup(&[("INSTALL", "absent")]).ends(1, &["no pip", "ensurepip"]);
    machine.setup(&[("HF_HUB_OFFLINE", "1")]).ends(1, &["HF_HUB_OFFLINE forbids", "hasten setup"]);
    machine.setup(&[("HASTEN_TORCH", "python3")]).ends(1, &["HASTEN_TORCH", "has no torch"]);
    machine.setup(&[("HASTEN_CACHE", "/dev/null/cache")]).ends(1, &["cannot write to the cache", "HASTEN_CACHE"]);
    machine.setup(&[("CXX", "absent++")]).ends(1, &["CXX", "absent++"]);
    assert_eq!(machine.calls(), "");
    machine.setup(&[("COMPILE", "fail")]).ends(1, &["cannot compile", "concepts: No such file", "C++20"]);
}

#[test]
fn a_missing_transformers_is_named_with_the_way_to_get_it() {
    let machine = Machine::with(&["python3", "c++"]);
    std::fs::create_dir(machine.0.path("model")).unwrap();
    machine.0.write("model/config.json", r#"{"model_type": "gpt_neox"}"#);
    let estimate = format!("estimate-memory {}", machine.0.path("model").display());
    machine.run(&format!("{estimate} --model-impl native"), &[]).ends(2, &["gpt_neox", "With --model-impl auto"]);

    // The user's own environment is never changed.
    let own = [("USERS_TORCH", working("torch"))];
    machine.run(&estimate, &own).ends(2, &["gpt_neox", "python3 -m pip install 'transformers>="]);
    assert!(!machine.calls().contains("install"));

    machine.setup(&[]).json();
    machine
        .run(&estimate, &[("HASTEN_OFFLINE", "1")])
        .ends(2, &["HASTEN_OFFLINE forbids", "hasten setup --transformers"]);
    machine
        .run("setup --transformers", &[("INSTALL", "absent")])
        .ends(1, &["cannot install transformers", "PIP_INDEX_URL"]);
}

#[test]
fn an_index_that_does_not_answer_is_named_with_its_remedy() {
    let index = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/simple", index.local_addr().unwrap());
    std::thread::spawn(move || index.incoming().for_each(drop));
    let pip =
        [("INSTALL", "real"), ("PIP_CONFIG_FILE", "/dev/null"), ("PIP_INDEX_URL", &address), ("PIP_RETRIES", "0")];
    Machine::with(&["python3", "c++"]).setup(&pip).ends(1, &["cannot install PyTorch", "network", "HASTEN_TORCH"]);
}

#[test]
fn a_pytorch_that_is_too_old_is_refused() {
    let machine = Machine::with(&["c++"]);
    let (old, working) = (machine.0.path("old"), Path::new(working("torch")));
    std::fs::create_dir(&old).unwrap();
    for part in ["lib", "include"] {
        std::os::unix::fs::symlink(working.join(part), old.join(part)).unwrap();
    }
    machine.0.write("old/build-version", "2.6.0\n");
    machine.setup(&[("HASTEN_TORCH", old.to_str().unwrap())]).ends(1, &["2.6.0", "2.7 or later"]);
}

#[test]
fn a_report_on_a_bare_machine_installs_nothing() {
    let (machine, recording) = (Machine::with(&["python3", "c++"]), machines::unpack("two-arc", &[]));
    let report = machine.run("env --json", &[("HASTEN_MACHINE", recording.path().to_str().unwrap())]).json();
    assert!(report["torch_version"].is_null() && report["torch"].as_str().unwrap().contains("hasten setup"));
    assert_eq!(machine.calls(), "");
}

#[test]
fn a_driver_or_a_card_too_old_for_the_wheel_is_refused_before_the_download() {
    let (machine, recording) = (Machine::with(&["python3", "c++"]), machines::unpack("nvidia-beside-integrated", &[]));
    let outcome = machine.run("setup --device cuda", &[("HASTEN_MACHINE", recording.path().to_str().unwrap())]);
    outcome.refused(&["driver is version 570", "needs 580"]);
    let volta = machines::unpack("nvidia", &["tools/"]);
    std::fs::create_dir(volta.path().join("tools")).unwrap();
    std::fs::write(volta.path().join("tools/nvidia-smi"), "GPU-1, 7.0, 16384 MiB, Tesla V100").unwrap();
    let outcome = machine.run("setup --device cuda", &[("HASTEN_MACHINE", volta.path().to_str().unwrap())]);
    outcome.refused(&["the PyTorch build for it is missing", "no kernels for the Tesla V100"]);
    assert_eq!(machine.calls(), "");
}

#[test]
fn auto_downloads_for_a_discrete_card_in_a_real_run_only_and_outlives_a_failed_download() {
    let machine = Machine::with(&["python3", "c++"]);
    machine.setup(&[]).ends(0, &[]);
    let (arc, laptop) =
        (machines::unpack("two-arc", &[]), machines::unpack("nvidia-beside-integrated", &["nvidia", "0000:01"]));
    let job = format!("finetune --device auto --model {} --data", machine.0.path("smollm2").display());
    let data = machine.0.path("chat.jsonl");
    for (recording, arguments, status, tries) in [
        (&laptop, "setup --device auto".to_owned(), 0, false),
        (&arc, format!("{job} {} --dry-run", data.display()), 0, false),
        (&arc, format!("{job} typo.jsonl --output unused"), 2, false),
        (&arc, "setup --device auto".to_owned(), 0, true),
    ] {
        let variables = [("HASTEN_MACHINE", recording.path().to_str().unwrap()), ("INSTALL", "absent")];
        let stderr = machine.run(&arguments, &variables).ends(status, &[]).stderr;
        assert_eq!(
            (stderr.contains("no pip"), stderr.contains("hasten setup --device xpu")),
            (tries, status == 0),
            "{stderr}"
        );
    }
}

/// Serves a package index with one wheel, whose only library is an empty one for Intel GPUs.
fn serve_index(scratch: &Scratch) -> String {
    const WHEEL: &str = "torch-2.15.0+xpu-py3-none-any.whl";
    const INFO: &str = "torch-2.15.0+xpu.dist-info";
    for (file, content) in [
        ("torch/version.py", "__version__ = '2.15.0+xpu'"),
        ("torch/lib/libtorch_xpu.so", ""),
        (&format!("{INFO}/METADATA"), "Metadata-Version: 2.1\nName: torch\nVersion: 2.15.0+xpu\n"),
        (&format!("{INFO}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        (&format!("{INFO}/RECORD"), ""),
    ] {
        std::fs::create_dir_all(scratch.path(file).parent().unwrap()).unwrap();
        scratch.write(file, content);
    }
    Outcome::of(Command::new("python3").args(["-m", "zipfile", "-c", WHEEL, "torch", INFO]).current_dir(&scratch.0))
        .ends(0, &[]);
    let (wheel, page) = (std::fs::read(scratch.path(WHEEL)).unwrap(), format!("<a href=\"/{WHEEL}\">{WHEEL}</a>"));
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}/whl/xpu", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let body = if request[0].contains(".whl") { &wheel } else { page.as_bytes() };
            let head = format!("HTTP/1.0 200 OK\r\nContent-Type: text/html\r\nContent-Length: {}\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        }
    });
    address
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_gpus_build_is_installed_from_its_index_only_when_asked_and_then_remembered() {
    let (machine, recording) = (Machine::with(&["python3", "c++"]), machines::unpack("two-arc", &[]));
    let index = serve_index(&machine.0);
    let variables = [
        ("HASTEN_MACHINE", recording.path().to_str().unwrap()),
        ("HASTEN_TORCH_INDEX", &index),
        ("USERS_TORCH", working("torch")),
        ("INSTALL", "real"),
        ("PIP_CONFIG_FILE", "/dev/null"),
    ];
    machine.run("test --device xpu", &variables).refused(&["has no libtorch_xpu", "hasten setup --device xpu"]);
    assert_eq!(machine.calls(), "");

    // A real wheel is too large to serve, so the rest of a PyTorch is linked in after pip has put this one in place.
    let stderr = machine
        .run("setup --device xpu", &variables)
        .ends(1, &["Installing the xpu build", "libtorch_cpu.so is missing"])
        .stderr;
    let missing = stderr.split_whitespace().find(|word| word.ends_with("libtorch_cpu.so")).unwrap();
    let (libraries, real) = (Path::new(missing).parent().unwrap(), Path::new(working("torch")));
    std::fs::remove_file(libraries.join("libtorch_xpu.so")).unwrap();
    for (from, to) in
        [("lib/libtorch_cpu.so", "libtorch_cpu.so"), ("lib/libc10.so", "libtorch_xpu.so"), ("include", "../include")]
    {
        std::os::unix::fs::symlink(real.join(from), libraries.join(to)).unwrap();
    }
    machine
        .run("test --device xpu", &variables)
        .refused(&["PyTorch 2.15.0+xpu", "the driver is missing or does not work"]);
    assert_eq!(machine.calls(), "install compile ");
}
