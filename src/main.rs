//! The `hasten` command: arguments in, a result on stdout, and an exit status.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use hasten::torch::{Device, Tensor, installation, note};
use hasten::{DeviceHandle, DeviceKind, Error, Result};
use hasten_recipes::Options;
use serde_json::json;

const FINETUNE_EXAMPLE: &str = r#"Example:
  hasten finetune --model google-t5/t5-small --data pairs.jsonl --source fr --target en \
      --prefix "translate French to English: " --output out"#;

fn command() -> Command {
    let config = Arg::new("config").long("config").value_name("FILE").value_parser(value_parser!(PathBuf));
    let overrides = Arg::new("overrides").value_name("KEY=VALUE").action(ArgAction::Append);
    let finetune = Command::new("finetune")
        .about("Fine-tune a Hugging Face model, fully or with LoRA")
        .after_help(FINETUNE_EXAMPLE)
        .args_override_self(true)
        .arg(config.help("A YAML file whose keys are the flags' names with underscores. Flags win over it"))
        .args(Options::flags())
        .arg(overrides.help("Options that win over the flags and the config"));
    let setup = Command::new("setup")
        .about("Find or install PyTorch and compile the bridge to it, ahead of the first run")
        .arg(Arg::new("device").long("device").default_value("auto").help("The device to prepare for: auto or cpu"))
        .arg(Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print the result as one JSON object"));
    Command::new("hasten")
        .about("Trains PyTorch models")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([finetune, setup])
}

fn finetune(matches: &ArgMatches) -> Result<String> {
    let mut options = Options::default();
    if let Some(file) = matches.get_one::<PathBuf>("config") {
        options.apply_file(file)?;
    }
    options.apply_flags(matches)?;
    for assignment in matches.get_many::<String>("overrides").into_iter().flatten() {
        options.apply_override(assignment)?;
    }
    Ok(hasten_recipes::finetune(&options)?.to_string())
}

fn setup(matches: &ArgMatches) -> Result<String> {
    let named = matches.get_one::<String>("device").filter(|name| *name != "auto");
    let device =
        DeviceHandle::choose(named.map(|name| name.parse::<DeviceKind>()).transpose().map_err(Error::Refused)?)?;
    let torch = installation()?;
    // Loading is not enough to show that the operators work.
    let one = Tensor::from_slice(&[1.0_f32], &[1, 1], Device::CPU)?.to(device.device(), hasten::DType::F32)?;
    one.matmul(&one)?.item()?;

    let (folder, bridge) = (torch.torch.display().to_string(), torch.bridge.display().to_string());
    Ok(if matches.get_flag("json") {
        json!({ "torch_version": torch.version, "torch": folder, "bridge": bridge, "device": device.kind().to_string() }).to_string()
    } else {
        format!(
            "PyTorch: {} in {folder} ({})\nBridge: {bridge}\nDevice: {} ({})",
            torch.version,
            torch.origin,
            device.kind(),
            device.reason()
        )
    })
}

fn print(result: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{result}") {
        // The work is done, and whoever closed the pipe did not want to hear about it.
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn main() -> ExitCode {
    let matches = command().get_matches();
    let outcome = match matches.subcommand() {
        Some(("finetune", matches)) => finetune(matches),
        Some(("setup", matches)) => setup(matches),
        _ => unreachable!("clap requires one of the subcommands"),
    };
    match outcome.and_then(|result| print(&result)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            note(format_args!("error: {error}"));
            ExitCode::from(if matches!(error, Error::Refused(_)) { 2 } else { 1 })
        }
    }
}
