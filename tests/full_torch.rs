//! What needs a whole PyTorch in Python: torchrun, groups that Python makes, a vendor's real library, and NVRTC.
//!
//! `PEER_PYTHON` names a Python that has the packages in `.ci/requirements.txt`.

mod machines;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use hasten::internal::{CUDA_SOURCE, check_kernels};
use hasten::torch::cuda::{Graph, Kernel, Nvrtc, launched_kernels};
use serde_json::Value;

/// Gives each line of stdout, and stderr.
#[track_caller]
fn run(command: &mut Command, status: i32) -> (Vec<Value>, String) {
    let python = std::env::var_os("PEER_PYTHON").unwrap();
    let output = command.env("HASTEN_TORCH", python).env("OMP_NUM_THREADS", "1").output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    (serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect(), stderr)
}

fn with_package(module: &str, source: &str) -> tempfile::TempDir {
    let packages = tempfile::tempdir().unwrap();
    let folder = packages.path().join(module.replace('.', "/"));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("__init__.py"), source).unwrap();
    packages
}

/// Gloo under a vendor's name. It says when groups are made and destroyed. A real one destroys them only once every rank has come.
const CCL: &str = "
import os, torch.distributed as d
d.Backend.register_backend('ccl', d.ProcessGroupGloo, devices=['cpu'])
destroy = d.destroy_process_group
make = d.new_group
d.new_group = lambda *ranks, **options: (os.write(2, b'group made\\n'), make(*ranks, **options))[1]
d.destroy_process_group = lambda *group: (os.write(2, b'groups destroyed\\n'), destroy(*group))
";

fn torchrun(processes: usize, program: impl AsRef<OsStr>) -> Command {
    let mut torchrun = Command::new(std::env::var_os("PEER_PYTHON").unwrap());
    torchrun.args(["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]);
    torchrun.arg(format!("--nproc-per-node={processes}")).arg(program);
    torchrun
}

#[test]
fn under_torchrun_collectives_run_natively_or_on_the_first_backend_that_python_has() {
    let packages = with_package("oneccl_bindings_for_pytorch", CCL);
    for (backends, carrier) in [("", "over gloo "), ("cpu:gloo", "over cpu:gloo "), ("xccl ccl", "over ccl ")] {
        let mut torchrun = torchrun(2, env!("CARGO_BIN_EXE_hasten"));
        torchrun.args(["test", "--device=cpu", "--json"]);
        let (reports, stderr) = run(torchrun.env("HASTEN_BACKEND", backends).env("PYTHONPATH", packages.path()), 0);
        assert_eq!(reports.len(), 2);
        assert_eq!(stderr.matches("groups destroyed").count(), if carrier == "over ccl " { 2 } else { 0 }, "{stderr}");
        for report in reports {
            assert!(report["checks"][0]["detail"].as_str().unwrap().contains(carrier), "{report}");
        }
    }
}

#[test]
fn a_command_that_fails_prints_its_error_and_never_waits_to_destroy_a_vendors_groups() {
    let (packages, output) = (with_package("oneccl_bindings_for_pytorch", CCL), tempfile::tempdir().unwrap());
    let mut torchrun = torchrun(2, env!("CARGO_BIN_EXE_hasten"));
    torchrun.args(["finetune", "--model=./absent", "--data=samples/chat.jsonl", "--device=cpu", "--output"]);
    let (_, stderr) =
        run(torchrun.arg(output.path()).env("HASTEN_BACKEND", "ccl").env("PYTHONPATH", packages.path()), 1);
    assert!(
        stderr.contains("Processes: 2")
            && stderr.contains("error: there is no folder")
            && !stderr.contains("groups destroyed"),
        "{stderr}"
    );
}

#[test]
fn a_pipeline_of_all_the_ranks_gets_a_second_group_for_its_gradients() {
    let (packages, output) = (with_package("oneccl_bindings_for_pytorch", CCL), tempfile::tempdir().unwrap());
    let mut torchrun = torchrun(2, env!("CARGO_BIN_EXE_hasten"));
    torchrun.args(["finetune", "--model=tests/fixtures/qwen3", "--data=samples/chat.jsonl", "--device=cpu", "--json"]);
    torchrun.args(["--pipeline-parallel=2", "--max-steps=2", "--output"]).arg(output.path());
    let (_, stderr) = run(torchrun.env("HASTEN_BACKEND", "ccl").env("PYTHONPATH", packages.path()), 0);
    assert_eq!(stderr.matches("group made").count(), 2, "{stderr}");
}

#[test]
fn a_program_destroys_a_vendors_groups_before_it_joins_again_and_at_exit_unless_it_has_failed() {
    if let Ok(failing_rank) = std::env::var("FAILING_RANK") {
        let join = || hasten::Accelerator::new(hasten::Settings::from_env().unwrap()).unwrap();
        drop(join());
        let accelerator = join();
        let one = hasten::Tensor::from_slice(&[1.0_f32], &[1], hasten::Device::CPU).unwrap();
        assert_eq!(accelerator.group().reduce(&one, hasten::Reduction::Sum).unwrap().to_vec::<f32>().unwrap(), [2.0]);
        if !failing_rank.is_empty() {
            assert_ne!(accelerator.group().rank().to_string(), failing_rank, "this rank fails alone");
            // As if in a collective, until torchrun stops it.
            std::thread::sleep(std::time::Duration::from_mins(5));
        }
        return;
    }
    let packages = with_package("oneccl_bindings_for_pytorch", CCL);
    for (failing_rank, status, destructions) in [("", 0, 4), ("1", 1, 2)] {
        let mut torchrun = torchrun(2, std::env::current_exe().unwrap());
        torchrun.args(["--include-ignored", "--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        torchrun.envs([("FAILING_RANK", failing_rank), ("HASTEN_BACKEND", "ccl"), ("HASTEN_DEVICE", "cpu")]);
        torchrun.env("PYTHONPATH", packages.path()).stdout(std::process::Stdio::null());
        let (_, stderr) = run(&mut torchrun, status);
        assert_eq!(stderr.matches("groups destroyed").count(), destructions, "{stderr}");
        assert_eq!(stderr.contains("this rank fails alone"), status == 1, "{stderr}");
    }
}

#[test]
fn under_torchrun_a_mesh_of_groups_that_python_made_trains_as_one_process_does() {
    let job =
        "finetune --model=tests/fixtures/qwen3 --data=samples/chat.jsonl --device=cpu --json --batch-size=5 --lr=0.01";
    let loss = |command: &mut Command, options: &str| {
        let output = tempfile::tempdir().unwrap();
        let (reports, stderr) =
            run(command.args(job.split(' ')).args(options.split_whitespace()).arg("--output").arg(output.path()), 0);
        assert!(reports.len() == 1 && (options.is_empty() || stderr.contains("over cpu:gloo")), "{stderr}");
        reports[0]["loss"].as_f64().unwrap()
    };
    let alone = loss(&mut Command::new(env!("CARGO_BIN_EXE_hasten")), "");
    for mesh in ["--tensor-parallel=2 --shard=full", "--pipeline-parallel=2 --context-parallel=2 --shard-group-size=1"]
    {
        let mut torchrun = torchrun(4, env!("CARGO_BIN_EXE_hasten"));
        torchrun.env("HASTEN_BACKEND", "cpu:gloo");
        let on_mesh = loss(&mut torchrun, &format!("{mesh} --save-every=2"));
        assert!((on_mesh / alone - 1.0).abs() < 1e-5, "{mesh}");
    }
}

fn finetune(machine: &str, packages: &Path, device: &str, status: i32) -> (Vec<Value>, String) {
    let (machine, output) = (machines::unpack(machine, &[]), tempfile::tempdir().unwrap());
    let mut hasten = Command::new(env!("CARGO_BIN_EXE_hasten"));
    hasten.args([
        "finetune",
        "--model=tests/fixtures/smollm2",
        "--data=samples/chat.jsonl",
        "--json",
        "--device",
        device,
    ]);
    // The recorded card's id, which hides any real one from NVIDIA's runtime.
    hasten
        .env("CUDA_VISIBLE_DEVICES", "GPU-aaaa1111")
        .env("HASTEN_MACHINE", machine.path())
        .env("PYTHONPATH", packages);
    run(hasten.arg("--output").arg(output.path()), status)
}

#[test]
fn a_vendors_software_that_loads_and_finds_no_card_is_refused_by_name_and_leaves_the_cpu_working() {
    let packages = with_package("habana_frameworks.torch", "import torch\nassert torch.ones(2).sum() == 2");
    let expected = finetune("cpu-only", packages.path(), "auto", 0).0.remove(0);
    for (machine, device) in [("nvidia", "cuda"), ("eight-gaudi", "hpu")] {
        let (_, refusal) = finetune(machine, packages.path(), device, 2);
        assert!(refusal.contains("the driver is missing or does not work"), "{refusal}");
        assert_eq!(refusal.contains("using PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"), device == "cuda");
        let (reports, stderr) = finetune(machine, packages.path(), "auto", 0);
        assert!(stderr.contains(&format!("Warning: {device} is not used, because the driver")), "{stderr}");
        assert_eq!((&reports[0]["device"], &reports[0]["loss"]), (&"cpu".into(), &expected["loss"]));
    }
}

#[test]
fn importing_torch_puts_no_python_function_in_place_of_an_operator() {
    const PLUG_IN: &str = "
import torch
# These stay in Python, and hasten calls neither.
unused = ('aten::linalg_polar', 'aten::_foreach_mm')
names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith('aten::') and not name.startswith(unused)]
in_python = [name for name in names if '/torch/_native/' in torch._C._dispatch_dump(name)]
raise RuntimeError(f'operators in Python: {in_python}')
";
    let packages = with_package("habana_frameworks.torch", PLUG_IN);
    let (_, refusal) = finetune("eight-gaudi", packages.path(), "hpu", 2);
    assert!(refusal.contains("operators in Python: []"), "{refusal}");
}

/// Links to each entry of `from` but those that are there already.
fn link_entries(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        if !to.join(entry.file_name()).exists() {
            std::os::unix::fs::symlink(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

#[test]
fn nvidias_libraries_are_found_where_pip_puts_torch_under_lib64_and_them_under_lib() {
    let hasten = || Command::new(env!("CARGO_BIN_EXE_hasten"));
    let (reports, _) = run(hasten().args(["setup", "--device=cpu", "--json"]), 0);
    let torch = Path::new(reports[0]["torch"].as_str().unwrap());
    // The same path each time, so that the bridge is compiled once.
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("split-prefix");
    let _ = std::fs::remove_dir_all(&prefix);
    let [lib, lib64] = ["lib", "lib64"].map(|name| prefix.join(name).join("python3/site-packages"));
    link_entries(&torch.join("lib"), &lib64.join("torch/lib"));
    link_entries(torch, &lib64.join("torch"));
    link_entries(torch.parent().unwrap(), &lib);

    let machine = machines::unpack("nvidia", &[]);
    // The card's library loads, and is refused only for want of a driver.
    for (device, words) in [("cpu", "\"device\":\"cpu\""), ("cuda", "the driver is missing or does not work")] {
        let mut setup = hasten();
        setup.args(["setup", "--json", "--device", device]).env("HASTEN_TORCH", lib64.join("torch"));
        setup.env("HASTEN_MACHINE", machine.path()).env("CUDA_VISIBLE_DEVICES", "GPU-aaaa1111");
        let output = setup.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(text.contains(words), "{text}");
    }
}

/// Runs this test again in a child, with a variable that tells it its part. Gives stdout.
fn in_child(variables: &[(&str, &OsStr)]) -> String {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).envs(variables.iter().copied());
    let output = child.output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(stdout.contains("ok. 1 passed"), "{stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

/// A process can load the simulator or NVIDIA's library, and not both. So one child says which kernels the trials
/// launch, which are all that can ever run, and another compiles those.
#[test]
#[expect(clippy::print_stdout, reason = "a child answers so")]
fn nvrtc_compiles_every_kernel_for_old_and_new_cards_without_spilling() {
    if let Ok(names) = std::env::var("KERNELS") {
        return compile_for_each_generation(&names.lines().collect::<Vec<_>>());
    }
    if std::env::var_os("HASTEN_SIMULATE").is_some() {
        check_kernels(hasten::Accelerator::from_env().unwrap().device()).unwrap();
        return println!("\n{}", launched_kernels().join("\n"));
    }
    let launched = in_child(&[("HASTEN_SIMULATE", "1".as_ref()), ("HASTEN_DEVICE", "cuda".as_ref())]);
    let names: Vec<_> = launched.lines().filter(|line| line.ends_with('>')).collect();
    for definition in CUDA_SOURCE.lines().filter_map(|line| line.trim_start_matches("SCAN_").strip_prefix("KERNEL ")) {
        let template = format!("{}<", definition.split('(').next().unwrap());
        assert!(names.iter().any(|name| name.starts_with(&template)), "no trial launches {template}");
    }
    let python = std::env::var_os("PEER_PYTHON").unwrap();
    in_child(&[("KERNELS", names.join("\n").as_ref()), ("HASTEN_TORCH", &python)]);
}

fn compile_for_each_generation(names: &[&str]) {
    Graph::check_library().unwrap();
    let nvrtc = Nvrtc::get().unwrap();
    let kernel = |name: &str| Kernel { source: CUDA_SOURCE, name: name.to_owned() };
    let newest = *nvrtc.architectures().unwrap().last().unwrap();
    std::thread::scope(|scope| {
        for architecture in BTreeSet::from([75, 90, newest]) {
            scope.spawn(move || {
                for name in names {
                    let log = nvrtc.compile(&kernel(name), architecture).unwrap().log;
                    let has_no_spills = log.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
                    assert!(has_no_spills && !log.contains("warning"), "{name} for sm_{architecture}: {log}");
                }
            });
        }
    });

    // A card that is newer than the compiler takes the code of its generation. The second answer is from the cache.
    let first = nvrtc.cached(&kernel(names[0]), 99).unwrap();
    let second = nvrtc.cached(&kernel(names[0]), 90).unwrap();
    assert!(second.log.is_empty() && second.cubin.starts_with(b"\x7fELF"));
    assert_eq!((first.symbol, first.cubin), (second.symbol, second.cubin));
    assert!(nvrtc.compile(&kernel("absent<float>"), 90).unwrap_err().to_string().contains("absent"));
}
