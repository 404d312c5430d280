//! What kind of job the options describe, and the kinds that hasten refuses.

use hasten_hardware::DeviceKind;

use crate::options::Options;
use crate::{Result, refuse};

/// Accepted because torchrun or accelerate has them, and worth a word because they do nothing here.
const WITHOUT_EFFECT: &[&str] = &[
    "rdzv_conf",
    "local_addr",
    "numa_binding",
    "logs_specs",
    "event_log_handler",
    "duplicate_stdout_filters",
    "duplicate_stderr_filters",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Strategy {
    Plain,
    Fsdp,
    DeepSpeed,
    Megatron,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wanted {
    Anything,
    Accelerator,
    Kind(DeviceKind),
}

pub(crate) struct Mode {
    pub(crate) strategy: Strategy,
    pub(crate) wanted: Wanted,
    /// The words that asked for that device.
    pub(crate) wanted_by: String,
    pub(crate) has_parallelism: bool,
}

impl Mode {
    pub(crate) fn of(options: &Options, warnings: &mut Vec<String>) -> Result<Self> {
        check(options, warnings)?;
        let strategies = [
            ("use_fsdp", Strategy::Fsdp),
            ("use_deepspeed", Strategy::DeepSpeed),
            ("use_megatron_lm", Strategy::Megatron),
        ];
        let flagged = strategies.into_iter().find(|(flag, _)| options.is_on(flag)).map(|(_, strategy)| strategy);
        // As in accelerate, a flag that names a mode sets the file's aside.
        let config = options.config.as_ref().filter(|_| flagged.is_none() && !options.is_on("multi_gpu"));
        let name = config.map_or("NO", |config| &config.distributed_type);
        let (strategy, of_config) = match name {
            "NO" => (Strategy::Plain, Wanted::Anything),
            "FSDP" => (Strategy::Fsdp, Wanted::Anything),
            "DEEPSPEED" => (Strategy::DeepSpeed, Wanted::Anything),
            "MEGATRON_LM" => (Strategy::Megatron, Wanted::Anything),
            "MULTI_GPU" => (Strategy::Plain, Wanted::Accelerator),
            "XLA" | "TPU" => {
                refuse!("distributed_type is {name}, and hasten cannot start TPU jobs. Use `accelerate launch`.")
            }
            _ => match name.strip_prefix("MULTI_").and_then(|kind| kind.to_lowercase().parse().ok()) {
                Some(kind) => (Strategy::Plain, Wanted::Kind(kind)),
                None => refuse!(
                    "distributed_type is {name}, which hasten cannot start. It knows NO, MULTI_GPU, FSDP, DEEPSPEED, \
                     MEGATRON_LM, and MULTI_ with one of {}.",
                    DeviceKind::ALL.iter().map(|kind| kind.to_string().to_uppercase()).collect::<Vec<_>>().join(", ")
                ),
            },
        };

        let per_machine = options.get("nproc_per_node").unwrap_or_default();
        let named = options
            .get("device")
            .map(str::parse::<DeviceKind>)
            .transpose()
            .or_else(|problem| refuse!("--device: {problem}"))?;
        let (wanted, wanted_by) = match per_machine.parse() {
            _ if options.is_on("cpu") => (Wanted::Kind(DeviceKind::Cpu), "--cpu".to_owned()),
            _ if let Some(kind) = named => (Wanted::Kind(kind), format!("--device {kind}")),
            Ok(kind) => (Wanted::Kind(kind), format!("--nproc_per_node {kind}")),
            _ if per_machine == "gpu" => (Wanted::Accelerator, "--nproc_per_node gpu".to_owned()),
            _ if options.is_on("multi_gpu") => (Wanted::Accelerator, "--multi_gpu".to_owned()),
            _ if of_config == Wanted::Anything && options.flag("gpu_ids").is_some_and(|ids| ids != "all") => {
                (Wanted::Accelerator, "--gpu_ids".to_owned())
            }
            _ if of_config == Wanted::Anything && options.config.as_ref().is_some_and(|config| config.use_cpu) => {
                (Wanted::Kind(DeviceKind::Cpu), "use_cpu".to_owned())
            }
            _ => (of_config, format!("distributed_type {name}")),
        };
        let in_file =
            config.is_some_and(|config| config.values.keys().any(|name| name.starts_with("parallelism_config_")));
        let has_parallelism = in_file || options.is_on("use_parallelism_config");
        Ok(Self { strategy: flagged.unwrap_or(strategy), wanted, wanted_by, has_parallelism })
    }
}

fn check(options: &Options, warnings: &mut Vec<String>) -> Result<()> {
    if options.is_on("tpu") || options.is_on("tpu_cluster") {
        refuse!("hasten cannot start TPU jobs. Use `accelerate launch`.");
    }
    if options.get("aws_access_key_id").or(options.get("aws_secret_access_key")).is_some() {
        refuse!("hasten cannot start SageMaker jobs. Use `accelerate launch`.");
    }
    for exclusive in
        [&["cpu", "multi_gpu"][..], &["use_fsdp", "use_deepspeed", "use_megatron_lm"], &["module", "no_python"]]
    {
        if let [first, second, ..] = exclusive.iter().filter(|flag| options.is_on(flag)).collect::<Vec<_>>()[..] {
            refuse!("--{first} and --{second} cannot be used together. Leave one out.");
        }
    }
    if let Some(kind) = options.get("device").filter(|kind| options.is_on("cpu") && *kind != "cpu") {
        refuse!("--cpu and --device {kind} cannot be used together. Leave one out.");
    }
    if options.is_on("json") && !options.is_on("dry_run") {
        refuse!(
            "--json describes a plan, so it needs --dry-run. To give it to the program, put it after the program's name."
        );
    }
    let ignored = WITHOUT_EFFECT.iter().filter(|name| options.given(name).is_some_and(|value| !value.is_empty()));
    warnings.extend(ignored.map(|name| format!("--{name} has no effect in hasten")));
    Ok(())
}
