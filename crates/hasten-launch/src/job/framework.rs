//! The variables from which accelerate, Trainer and hasten's own workers learn the options.

use hasten_hardware::Host;

use super::Variables;
use super::devices::Devices;
use super::layout::Layout;
use super::mode::{Mode, Strategy, Wanted};
use super::program::uses_hasten_engine;
use crate::options::setting::{Family, truth_of};
use crate::options::{Options, table};
use crate::{Result, refuse};

pub(super) struct Framework<'a> {
    pub(super) options: &'a Options,
    pub(super) mode: &'a Mode,
    pub(super) host: &'a Host,
}

impl Framework<'_> {
    pub(super) fn variables(
        &self,
        devices: &Devices,
        layout: &Layout,
        warnings: &mut Vec<String>,
    ) -> Result<Variables> {
        let Self { options, mode, .. } = self;
        let mut variables = Variables::new();
        let asks_to_compile = table::DYNAMO.settings.iter().any(|setting| options.given(setting.name).is_some());
        let families = [
            (&table::FAMILIES[0], true, ""),
            (&table::DYNAMO, mode.strategy != Strategy::DeepSpeed || asks_to_compile, ""),
            (&table::FSDP, mode.strategy == Strategy::Fsdp, "--use_fsdp"),
            (&table::DEEPSPEED, mode.strategy == Strategy::DeepSpeed, "--use_deepspeed"),
            (&table::MEGATRON, mode.strategy == Strategy::Megatron, "--use_megatron_lm"),
            (&table::PARALLELISM, mode.has_parallelism, "--use_parallelism_config"),
            (&table::FP8, options.get("mixed_precision") == Some("fp8"), "--mixed_precision fp8"),
        ];
        for (family, is_on, switch) in families {
            if is_on {
                variables.extend(self.export(family));
                variables.extend(
                    switch
                        .strip_prefix("--use_")
                        .map(|name| (format!("ACCELERATE_USE_{}", name.to_uppercase()), "true".to_owned())),
                );
            } else if let Some(setting) = family.settings.iter().find(|setting| options.flag(setting.name).is_some()) {
                warnings.push(format!("--{} has no effect without {switch}", setting.name));
            }
        }
        if let Some(list) = variables.remove("ACCELERATE_FP8_OVERRIDE_LINEAR_PRECISION") {
            variables.extend(fp8_overrides(&list)?);
        }
        for (size, details) in [("cp", "CP_COMM"), ("sp", "SP_SEQ"), ("sp", "SP_ATTN")] {
            if options.count(&format!("parallelism_config_{size}_size")) == Some(1) {
                variables.retain(|name, _| !name.starts_with(&format!("PARALLELISM_CONFIG_{details}")));
            }
        }
        if variables.get("ACCELERATE_DEBUG_MODE").is_some_and(|value| value == "false") {
            variables.remove("ACCELERATE_DEBUG_MODE");
        }
        if options.is_on("enable_cpu_affinity") {
            variables.insert("ACCELERATE_CPU_AFFINITY".to_owned(), "1".to_owned());
        }
        match mode.strategy {
            Strategy::Fsdp => self.check_fsdp()?,
            Strategy::DeepSpeed => variables.extend(self.deepspeed(layout, warnings)?),
            Strategy::Plain | Strategy::Megatron => {}
        }
        let is_hasten = std::path::Path::new(&options.program[0]).ends_with("hasten") || uses_hasten_engine(options);
        if devices.is_cpu() && mode.strategy != Strategy::Plain && layout.size() > 1 && !is_hasten {
            warnings.push("accelerate shards only on accelerators. On the CPU, a script that uses it will fail, or keep the whole model on each worker. With --engine hasten, or hasten's own Accelerator, it is sharded.".to_owned());
        }
        self.check_parallelism(layout, warnings);
        variables.extend(self.device_variables(devices, layout));
        Ok(variables)
    }

    /// A default leaves alone a variable that the user has exported.
    fn export(&self, family: &Family) -> impl Iterator<Item = (String, String)> {
        family.settings.iter().filter_map(move |setting| {
            let variable = family.variable(setting)?;
            let default = setting.default.filter(|_| self.host.variable(&variable).is_none());
            let value = self.options.given(setting.name).or(default)?;
            Some((variable, value.to_owned()))
        })
    }

    fn device_variables(&self, devices: &Devices, layout: &Layout) -> Variables {
        let Self { options, mode, .. } = self;
        // Without it, each of accelerate's workers on a CPU would take itself for the only one. With it, accelerate
        // would leave DeepSpeed out without a word.
        let must_be_told = layout.size() > 1 && mode.strategy != Strategy::DeepSpeed;
        let uses_cpu = devices.is_cpu() && (mode.wanted != Wanted::Anything || must_be_told);
        let precision = options.given("mixed_precision").map(|name| if name == "no" { "fp32" } else { name });
        let is_named = mode.wanted != Wanted::Anything || devices.is_simulated;
        let variables = [
            ("ACCELERATE_USE_CPU", uses_cpu.then(|| "true".to_owned())),
            ("HASTEN_DEVICE", devices.kind.filter(|_| is_named).map(|kind| kind.to_string())),
            ("HASTEN_SIMULATE", devices.is_simulated.then(|| if devices.is_cpu() { "0" } else { "1" }.to_owned())),
            ("HASTEN_PRECISION", precision.map(str::to_owned)),
            ("HASTEN_TIMEOUT", options.get("timeout").map(str::to_owned)),
        ];
        variables.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }

    fn check_fsdp(&self) -> Result<()> {
        if self.options.is_on("fsdp_cpu_ram_efficient_loading") && !self.options.is_on("fsdp_sync_module_states") {
            refuse!(
                "fsdp_cpu_ram_efficient_loading loads the weights on one rank only, so it needs fsdp_sync_module_states: true"
            );
        }
        Ok(())
    }

    fn deepspeed(&self, layout: &Layout, warnings: &mut Vec<String>) -> Result<Variables> {
        let options = self.options;
        let runner = options.get("deepspeed_multinode_launcher").or(options.get("deepspeed_hostfile").map(|_| "pdsh"));
        let logs_in = runner.filter(|runner| !["standard", "nossh"].contains(runner));
        if let Some(runner) = logs_in.filter(|_| layout.launchers > 1 && layout.scheduler.is_none()) {
            refuse!(
                "DeepSpeed's `{runner}` runner logs in to the other machines, and hasten does not. Pass \
                 `--deepspeed_multinode_launcher standard`, and start hasten on each machine, or under srun or mpirun."
            );
        }
        let filters = ["deepspeed_exclusion_filter", "deepspeed_inclusion_filter"].into_iter();
        warnings.extend(
            filters
                .filter(|name| options.get(name).is_some())
                .map(|name| format!("{name} has no effect in hasten. Use --gpu_ids.")),
        );

        let mut keys = options.config.as_ref().map_or_else(Vec::new, |config| config.deepspeed_keys.clone());
        if options.flag("mixed_precision").is_none() && options.in_config("mixed_precision").is_some() {
            keys.push("mixed_precision".to_owned());
        }
        let inherited = self.host.variable("PYTHONPATH").filter(|path| !path.is_empty());
        let path = format!(
            "{}{}",
            std::env::current_dir()?.display(),
            inherited.map_or_else(String::new, |path| format!(":{path}"))
        );
        Ok([("ACCELERATE_CONFIG_DS_FIELDS".to_owned(), keys.join(",").to_lowercase()), ("PYTHONPATH".to_owned(), path)]
            .into())
    }

    fn check_parallelism(&self, layout: &Layout, warnings: &mut Vec<String>) {
        let names =
            ["dp_replicate", "dp_shard", "tp", "cp", "sp"].map(|name| format!("parallelism_config_{name}_size"));
        let sizes = names.map(|name| self.options.count(&name).unwrap_or(1));
        let product = sizes.into_iter().fold(1, usize::saturating_mul);
        if self.mode.has_parallelism && product > 1 && product != layout.size() {
            warnings.push(format!(
                "the sizes in parallelism_config multiply to {product}, and the job has {} workers",
                layout.size()
            ));
        }
    }
}

fn fp8_overrides(list: &str) -> Result<Variables> {
    let truths: Option<Vec<bool>> = list.trim_matches(['[', ']', '(', ')']).split(',').map(truth_of).collect();
    let Some(truths) = truths.filter(|truths| truths.len() == 3) else {
        refuse!("fp8_override_linear_precision is `{list}`, and must be three of true and false");
    };
    let names = ["FPROP", "DGRAD", "WGRAD"].map(|product| format!("ACCELERATE_FP8_OVERRIDE_{product}"));
    Ok(names.into_iter().zip(truths.iter().map(ToString::to_string)).collect())
}
