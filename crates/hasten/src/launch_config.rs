//! Reading what other tools' configs ask for: accelerate's launch config, and a DeepSpeed JSON.

use std::io::Read;
use std::path::Path;

use hasten_hardware::Host;
use hasten_plan::configs::{Imported, MixedPrecision, from_deepspeed, from_launcher};

use crate::{Error, Precision, Result, refuse};

const LARGEST_CONFIG: u64 = 1 << 20;

/// The launch config, under the DeepSpeed JSON that is given or that the launch config names.
pub fn import_configs(deepspeed: Option<&Path>) -> Result<Imported> {
    import_configs_on(&Host::current(), deepspeed)
}

/// As [`import_configs`], from that host's variables.
pub(crate) fn import_configs_on(host: &Host, deepspeed: Option<&Path>) -> Result<Imported> {
    let (mut imported, named_by_launcher) = from_launcher(|name| host.variable(name)).map_err(Error::refused)?;
    let Some(path) = deepspeed.or(named_by_launcher.map(Path::new)) else { return Ok(imported) };

    // DeepSpeed takes the JSON itself in place of a path.
    let (name, json) = match path.to_str() {
        Some(json) if json.trim_start().starts_with('{') => ("the DeepSpeed config".to_owned(), json.to_owned()),
        _ => (path.display().to_string(), read_config(path)?),
    };
    let earlier_notices = imported.notices.len();
    if let Err(problem) = from_deepspeed(&json, &mut imported) {
        refuse!("{name}: {problem}");
    }
    for notice in &mut imported.notices[earlier_notices..] {
        *notice = format!("{name}: {notice}");
    }
    Ok(imported)
}

impl From<MixedPrecision> for Precision {
    fn from(asked: MixedPrecision) -> Self {
        match asked {
            MixedPrecision::No => Self::Fp32,
            MixedPrecision::Fp16 => Self::Fp16,
            MixedPrecision::Bf16 => Self::Bf16,
        }
    }
}

fn read_config(path: &Path) -> Result<String> {
    let name = path.display();
    let mut text = String::new();
    match std::fs::File::open(path).and_then(|file| file.take(LARGEST_CONFIG + 1).read_to_string(&mut text)) {
        Ok(bytes) if bytes as u64 > LARGEST_CONFIG => {
            refuse!("{name}: a config may hold at most 1 MiB. Is this the right file?")
        }
        Ok(_) => Ok(text),
        Err(error) => refuse!("{name}: cannot read the DeepSpeed config: {error}. It must be a JSON file in UTF-8."),
    }
}
