//! Choosing and refusing devices on recorded machines, and vendors' Python packages, which stand-ins play.

use super::*;

/// A command on a recorded machine, with the PyTorch of the other tests and nothing to download.
struct Trial {
    scratch: Scratch,
    machine: TempDir,
    variables: Vec<(String, String)>,
}

impl Trial {
    fn on(machine: &str, without: &[&str]) -> Self {
        Self { scratch: Scratch::new(), machine: machines::unpack(machine, without), variables: Vec::new() }
    }

    fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Installs a package that records its import, with some of the environment, and then runs `body`.
    fn with_package(self, module: &str, version: &str, body: &str) -> Self {
        let folder = format!("packages/{}", module.replace('.', "/"));
        std::fs::create_dir_all(self.scratch.path(&folder)).unwrap();
        let source = format!(
            "import os\n__version__ = '{version}'\nprint('a banner')\n\
             seen = [os.environ.get(name, '-') for name in ('PT_HPU_LAZY_MODE', 'HLS_MODULE_ID')]\n\
             with open('imports', 'a') as log:\n    print(__name__, *seen, file=log)\n{body}\n"
        );
        self.scratch.write(&format!("{folder}/__init__.py"), source);
        let packages = self.scratch.path("packages");
        self.with("PYTHONPATH", packages.to_str().unwrap())
    }

    fn imports(&self) -> String {
        std::fs::read_to_string(self.scratch.path("imports")).unwrap_or_default().trim().to_owned()
    }

    fn run(&self, command: &mut Command) -> Outcome {
        command.env_remove("HASTEN_DEVICE").env("HASTEN_MACHINE", self.machine.path()).env("HASTEN_OFFLINE", "1");
        Outcome::of(command.env("HASTEN_TORCH", working("torch")).envs(self.variables.clone()))
    }

    fn finetune(&self, options: &str) -> Outcome {
        self.run(&mut self.scratch.command(&format!("{CHAT} --max-steps 1 --output out --overwrite --json {options}")))
    }
}

const IPEX: &str = "intel_extension_for_pytorch";
const GAUDI: &str = "habana_frameworks.torch";

fn matching_ipex() -> String {
    format!("{}.10+xpu", working("torch_version").split('.').take(2).collect::<Vec<_>>().join("."))
}

#[test]
fn a_named_device_that_is_unusable_is_refused_with_its_layer_and_remedy_before_the_model_is_sought() {
    for (trial, device, words) in [
        (Trial::on("cpu-only", &[]), "xpu", &["the hardware is missing", "--simulate"][..]),
        (Trial::on("cpu-only", &[]), "mps", &["the hardware is missing"]),
        (Trial::on("nvidia", &["tools/", "DRIVER"]), "cuda", &["the driver is missing", "ubuntu-drivers install"]),
        (Trial::on("nvidia", &[]).with("CUDA_VISIBLE_DEVICES", ""), "cuda", &["hidden", "unset CUDA_VISIBLE_DEVICES"]),
        (Trial::on("two-arc", &["dev/dri"]), "xpu", &["permission is missing", "--device /dev/dri"]),
        (Trial::on("two-arc", &[]), "xpu", &["the PyTorch build for it is missing", "hasten setup --device xpu"]),
        (Trial::on("eight-gaudi", &[]), "hpu", &["the plug-in is missing", "habanalabs-installer.sh"]),
        (Trial::on("eight-gaudi", &[]).with("PT_HPU_LAZY_MODE", "1"), "hpu", &["PT_HPU_LAZY_MODE=1", "eager"]),
        (Trial::on("cpu-only", &[]).with("PT_HPU_LAZY_MODE", "1"), "hpu --simulate", &["PT_HPU_LAZY_MODE"]),
        (Trial::on("cpu-only", &[]), "hpu --simulate-card gaudi9", &["gaudi2, gaudi1, gaudi3"]),
        (Trial::on("cpu-only", &[]), "auto --simulate", &["cuda, mps, xpu, hpu"]),
    ] {
        trial.finetune(&format!("--device {device} model=absent/model")).refused(words);
        assert!(!trial.scratch.path("out").exists());
    }
}

#[test]
fn a_flag_turns_off_the_environments_simulation() {
    let trial = Trial::on("cpu-only", &[]).with("HASTEN_SIMULATE", "1");
    trial.finetune("--device xpu --simulate=false").refused(&["the hardware is missing"]);
    assert_eq!(trial.finetune("--device xpu").json()["simulated"], true);
}

#[test]
fn a_local_rank_beyond_the_devices_is_refused_and_never_sent_to_the_cpu() {
    let gaudi = || Trial::on("eight-gaudi", &[]).with("HABANA_VISIBLE_MODULES", "4,5").with("LOCAL_RANK", "2");
    gaudi().finetune("").refused(&["local rank is 2", "at most 2 processes"]);
    let simulated = || Trial::on("cpu-only", &[]).with("WORLD_SIZE", "4");
    simulated().with("LOCAL_RANK", "2").finetune("--device xpu --simulate").refused(&["local rank is 2"]);
    let masked = simulated().with("LOCAL_RANK", "1").with("ZE_AFFINITY_MASK", "1");
    masked.finetune("--device xpu --simulate").refused(&["only 1 of these"]);
}

#[test]
fn auto_says_why_each_accelerator_is_not_used() {
    let laptop = Trial::on("nvidia-beside-integrated", &["tools/", "DRIVER=nvidia"]);
    let words =
        ["Warning: cuda is not used, because the driver", "xpu is not used", "not a discrete card", "Device: cpu"];
    assert_eq!(laptop.finetune("").ends(0, &words).json()["device"], "cpu");
    Trial::on("eight-gaudi", &[]).finetune("").ends(0, &["Warning: hpu is not used, because the plug-in"]);
    Trial::on("eight-gaudi", &[]).with("PT_HPU_LAZY_MODE", "1").finetune("").refused(&["PT_HPU_LAZY_MODE"]);
}

#[test]
fn other_vendors_packages_and_settings_change_nothing_on_a_cpu_or_a_cuda_machine() {
    for options in ["", "--device cuda --simulate"] {
        let plain = Trial::on("cpu-only", &[]).finetune(options).json();
        let trial = Trial::on("cpu-only", &[]).with("PT_HPU_LAZY_MODE", "1").with("ZE_AFFINITY_MASK", "9");
        let trial =
            trial.with_package(IPEX, &matching_ipex(), "raise OSError").with_package(GAUDI, "1.23", "raise OSError");
        let outcome = trial.finetune(options);
        assert!(!outcome.stderr.contains("Warning") && trial.imports().is_empty(), "{}", outcome.stderr);
        assert_eq!(outcome.json()["loss"], plain["loss"]);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn ipex_comes_first_when_it_matches_and_stock_pytorch_goes_on_when_it_does_not_load() {
    let matching = matching_ipex();
    for (version, body, is_imported, words) in [
        (&*matching, "", true, &["no longer maintained", "through IPEX 2."][..]),
        ("2.1.40+xpu", "", false, &["Warning", "does not match PyTorch", "stock"]),
        (&matching, "raise OSError('libze_loader.so.1')", true, &["Warning", "OSError: libze_loader.so.1", "stock"]),
        (&matching, "raise SystemExit(127)", true, &["Warning", "SystemExit: 127", "stock"]),
        (&matching, "import torch", true, &["torch cannot be imported beside a simulated device"]),
    ] {
        let trial = Trial::on("cpu-only", &[]).with_package(IPEX, version, body);
        assert_eq!(trial.finetune("--device xpu --simulate").ends(0, words).json()["device"], "xpu");
        assert_eq!(trial.imports().starts_with(IPEX), is_imported, "{body}");
    }
}

#[test]
fn the_gaudi_plugin_is_imported_in_eager_mode_with_this_ranks_module() {
    let gaudi = |body| Trial::on("eight-gaudi", &[]).with_package(GAUDI, "1.23.0", body);
    let simulated = gaudi("");
    simulated.finetune("--device hpu --simulate").ends(0, &["through the Gaudi plug-in 1.23.0"]);
    assert_eq!(simulated.imports(), "habana_frameworks.torch 0 -");

    // The stand-in registers no device, so the real route ends at the next layer.
    let real = gaudi("").with("HABANA_VISIBLE_MODULES", "6,2").with("LOCAL_RANK", "1");
    real.finetune("--device hpu").refused(&["the driver is missing or does not work", "hl-smi"]);
    assert_eq!(real.imports(), "habana_frameworks.torch 0 2");
    gaudi("assert False, 'needs torch 2.9'").finetune("--device hpu").refused(&["plug-in", "needs torch 2.9"]);
}

#[test]
fn a_plugins_exit_function_runs_once_whether_the_run_ends_well_or_not() {
    let body = "import atexit\natexit.register(print, 'the card is released')";
    let trial = Trial::on("eight-gaudi", &[]).with_package(GAUDI, "1.23.0", body);
    for (options, status) in [("--device hpu --simulate", 0), ("--device hpu", 2)] {
        let stderr = trial.finetune(options).ends(status, &[]).stderr;
        assert_eq!(stderr.matches("the card is released").count(), 1, "{stderr}");
    }
}

#[test]
fn env_gives_each_device_with_a_reason_and_no_secret() {
    let secrets =
        ["HF_TOKEN", "HF_ENDPOINT", "HASTEN_TORCH_INDEX", "PIP_INDEX_URL", "AWS_SECRET_ACCESS_KEY", "HASTEN_OTHER"];
    let trial = Trial::on("two-arc", &[]).with("ZE_AFFINITY_MASK", "1").with_package(IPEX, "2.8.10+xpu", "");
    let trial = secrets.into_iter().fold(trial, |trial, name| trial.with(name, "https://me:hunter2@host"));
    let text = trial.run(hasten().arg("env")).ends(0, &[]).stdout;
    assert!(
        ["ZE_AFFINITY_MASK=1", "HF_TOKEN=(set)", "intel_extension_for_pytorch 2.8.10+xpu"]
            .iter()
            .all(|line| text.contains(line)),
        "{text}"
    );
    let report = trial.run(hasten().args(["env", "--json"])).json();
    assert!(!format!("{text}{report}").contains("hunter2"));

    assert_eq!(report["torch_version"], working("torch_version"));
    let devices = report["devices"].as_array().unwrap();
    let available: Vec<_> =
        devices.iter().map(|device| (device["kind"].as_str().unwrap(), device["available"] == true)).collect();
    assert_eq!(available, [("cpu", true), ("cuda", false), ("mps", false), ("xpu", false), ("hpu", false)]);
    assert!(devices[3]["reason"].as_str().unwrap().contains("has no libtorch_xpu"));
}
