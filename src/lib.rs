//! The `hasten` command: arguments in, a result on stdout, and an exit status.

mod failure;
mod recipes;
mod repeats;
mod setup;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use clap_complete::Shell;
use hasten::torch::note;
use hasten::{Error, Result, Settings};
use hasten_launch::Outcome;
use hasten_recipes::{
    Chat, DeviceFlags, EstimateMemory, Evaluate, Export, Generate, MachineReport, Merge, Options, Push, adjust,
    self_check,
};
use serde::Serialize;

const SUCCESS: u8 = 0;
const CONFIG_HELP: &str = "One of `hasten recipes`, or a YAML file: hasten's, whose keys are the flags' names with \
    underscores, or torchtune's, Axolotl's or LLaMA-Factory's. Flags win over it";
const FINETUNE_EXAMPLE: &str = r#"Example:
  hasten finetune --model google-t5/t5-small --data pairs.jsonl --source fr --target en \
      --prefix "translate French to English: " --output out"#;

fn command() -> Command {
    let config = Arg::new("config").long("config").value_name("NAME_OR_FILE").value_parser(value_parser!(PathBuf));
    let overrides = Arg::new("overrides").value_name("KEY=VALUE").action(ArgAction::Append);
    let finetune = Command::new("finetune")
        .about("Fine-tune a Hugging Face model, fully or with LoRA")
        .after_help(FINETUNE_EXAMPLE)
        .args_override_self(true)
        .arg(config.help(CONFIG_HELP))
        .args(Options::flags())
        .arg(overrides.help("Options that win over the flags and the config"));
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print the result as one JSON object");
    let with_transformers = Arg::new("transformers").long("transformers").action(ArgAction::SetTrue);
    let setup = Command::new("setup")
        .about("Find or install PyTorch and compile the bridge to it, ahead of the first run")
        .args(DeviceFlags::flags())
        .arg(with_transformers.help("Also find or install transformers, for models that hasten does not implement"))
        .arg(&json);
    let env = Command::new("env").about("Describe this machine and its devices, to paste into a bug report").arg(&json);
    let test = Command::new("test")
        .about("Check that a device computes and trains as the CPU does, and under a launcher that collectives work")
        .args(DeviceFlags::flags())
        .arg(&json);
    let merge = Merge::augment_args(Command::new("merge-weights"))
        .mut_arg("trust_remote_code", adjust)
        .about("Turn a checkpoint or an adapter into a plain model");
    let evaluate =
        Evaluate::augment_args(Command::new("evaluate")).mut_args(adjust).about("Score a model on a data file");
    let generate = Generate::augment_args(Command::new("generate"))
        .mut_args(adjust)
        .about("Run a model on a prompt, or on a file of them");
    let estimate = EstimateMemory::augment_args(Command::new("estimate-memory"))
        .mut_args(adjust)
        .about("Size a model from its config, for inference and for training");
    let push = Push::augment_args(Command::new("push")).about("Push a saved model or adapter to the Hub");
    let recipes = Command::new("recipes")
        .about("List the built-in recipes, or print one")
        .arg(Arg::new("name").value_name("NAME").help("The recipe to print, as YAML"))
        .arg(&json);
    let completions = Command::new("completions")
        .about("Print a shell's script that completes hasten's commands and flags")
        .arg(Arg::new("shell").value_name("SHELL").required(true).value_parser(value_parser!(Shell)));
    Command::new("hasten")
        .about("Trains PyTorch models")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            finetune,
            recipes,
            evaluate.args_override_self(true),
            generate.args_override_self(true),
            Chat::command(),
            estimate.args_override_self(true),
            merge,
            push,
            Export::augment_args(Command::new("export")).about("Write a model or an adapter for llama.cpp and Ollama"),
            hasten_launch::launch_command(),
            hasten_launch::config_command(),
            setup,
            env,
            test,
            completions,
        ])
}

fn finetune(matches: &ArgMatches, typed: &[OsString]) -> Result<u8> {
    let notices = check_repeats("finetune", typed)?;
    let config = matches.get_one::<PathBuf>("config").map(|named| recipes::config(named));
    let config = config.transpose().inspect_err(let_rank_0_speak_first)?;
    let overrides: Vec<String> = matches.get_many("overrides").into_iter().flatten().cloned().collect();
    let mut options = Options::from_command_line(config, matches, &overrides).inspect_err(let_rank_0_speak_first)?;
    if let Some(flags) = options.launch_flags()? {
        return launch_self(flags, typed);
    }
    show_notices(&notices);
    options.catch_signals();
    let report = hasten_recipes::finetune(&options).inspect_err(let_rank_0_speak_first)?;
    if report.is_main() {
        print(&report.to_string())?;
    }
    Ok(SUCCESS)
}

fn evaluate(matches: &ArgMatches, typed: &[OsString]) -> Result<u8> {
    let notices = check_repeats("evaluate", typed)?;
    let job = Evaluate::from_arg_matches(matches).map_err(refusal)?;
    if let Some(flags) = job.launch_flags()? {
        return launch_self(flags, typed);
    }
    show_notices(&notices);
    if let Some(scores) = job.run().inspect_err(let_rank_0_speak_first)? {
        print(&scores)?;
    }
    Ok(SUCCESS)
}

/// Gives the notices, for the process that runs the job to show.
fn check_repeats(name: &str, typed: &[OsString]) -> Result<Vec<String>> {
    let Some(subcommand) = command().find_subcommand(name).cloned() else { return Ok(Vec::new()) };
    repeats::check(subcommand, typed).inspect_err(let_rank_0_speak_first)
}

fn show_notices(notices: &[String]) {
    if is_main() {
        for notice in notices {
            note(format_args!("Notice: {notice}"));
        }
    }
}

/// Runs this same command as each worker.
fn launch_self(flags: Vec<String>, typed: &[OsString]) -> Result<u8> {
    let flags = ["launch".to_owned()].into_iter().chain(flags).map(OsString::from);
    let arguments = flags.chain(hasten_launch::own_command()?).chain(typed.iter().cloned());
    launch(&hasten_launch::launch_command().try_get_matches_from(arguments).map_err(refusal)?)
}

/// Most refusals are every process's. Once rank 0 has printed one and ended, a launcher stops the others.
fn let_rank_0_speak_first(error: &Error) {
    if matches!(error, Error::Refused(_)) && !is_main() {
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn is_main() -> bool {
    Settings::from_own_variables().ok().is_none_or(|settings| settings.ranks.rank == 0)
}

fn launch(matches: &ArgMatches) -> Result<u8> {
    match hasten_launch::launch(matches).map_err(launcher_error)? {
        Outcome::Plan(plan) => {
            print(&plan)?;
            Ok(SUCCESS)
        }
        Outcome::Status(status) => Ok(status),
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
fn refusal(error: clap::Error) -> Error {
    Error::refused(error.to_string())
}

fn device_settings(matches: &ArgMatches) -> Result<Settings> {
    DeviceFlags::from_arg_matches(matches).map_err(refusal)?.settings()
}

fn render(report: &(impl Display + Serialize), matches: &ArgMatches) -> Result<String> {
    Ok(if matches.get_flag("json") {
        serde_json::to_string(report).map_err(std::io::Error::from)?
    } else {
        report.to_string()
    })
}

/// Prints the report whatever the outcome.
fn test(matches: &ArgMatches) -> Result<()> {
    let report = self_check(&device_settings(matches)?)?;
    print(&render(&report, matches)?)?;
    if report.passed() {
        Ok(())
    } else {
        Err(Error::Other("a check failed. Report it with the output of `hasten env`.".into()))
    }
}

fn print_completions(matches: &ArgMatches) -> Result<()> {
    let Some(shell) = matches.get_one::<Shell>("shell") else { return Ok(()) };
    let with_names = |name: Arg| name.value_parser(PossibleValuesParser::new(recipes::names()));
    let mut command = command().mut_subcommand("recipes", |recipes| recipes.mut_arg("name", with_names));
    // Written straight to stdout, a closed pipe would be a panic.
    let mut script = Vec::new();
    clap_complete::generate(*shell, &mut command, "hasten", &mut script);
    ignore_broken_pipe(std::io::stdout().write_all(&script).map_err(Error::from))
}

fn launcher_error(error: hasten_launch::Error) -> Error {
    match error {
        hasten_launch::Error::Refused(cause) => Error::refused(cause),
        other => Error::Other(other.into()),
    }
}

fn run(name: &str, matches: &ArgMatches, typed: &[OsString]) -> Result<u8> {
    match name {
        "finetune" => return finetune(matches, typed),
        "evaluate" => return evaluate(matches, typed),
        "generate" => {
            show_notices(&check_repeats(name, typed)?);
            ignore_broken_pipe(Generate::from_arg_matches(matches).map_err(refusal)?.run(&mut std::io::stdout()))?;
        }
        "chat" => {
            show_notices(&check_repeats(name, typed)?);
            ignore_broken_pipe(Chat::from_matches(matches)?.run(&mut std::io::stdout()))?;
        }
        "estimate-memory" => {
            show_notices(&check_repeats(name, typed)?);
            print(&EstimateMemory::from_arg_matches(matches).map_err(refusal)?.run()?)?;
        }
        "launch" => return launch(matches),
        "merge-weights" => print(&Merge::from_arg_matches(matches).map_err(refusal)?.run()?)?,
        "push" => print(&Push::from_arg_matches(matches).map_err(refusal)?.run()?)?,
        "export" => print(&Export::from_arg_matches(matches).map_err(refusal)?.run()?)?,
        "config" => print(&format!("Wrote {}", hasten_launch::config(matches).map_err(launcher_error)?.display()))?,
        "setup" => print(&setup::setup(
            &device_settings(matches)?,
            matches.get_flag("transformers"),
            matches.get_flag("json"),
        )?)?,
        "env" => print(&render(&MachineReport::gather()?, matches)?)?,
        "test" => test(matches)?,
        "recipes" => match matches.get_one::<String>("name") {
            Some(name) => print(&render(&recipes::find(name)?, matches)?)?,
            None => print(&render(&recipes::list(), matches)?)?,
        },
        "completions" => print_completions(matches)?,
        _ => unreachable!("clap knows no other subcommand"),
    }
    Ok(SUCCESS)
}

fn print(result: &str) -> Result<()> {
    ignore_broken_pipe(writeln!(std::io::stdout(), "{}", hasten::torch::printable(result)).map_err(Error::from))
}

/// Whoever closed the pipe did not want to hear more.
fn ignore_broken_pipe(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(Error::Io(error)) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

/// clap stops at the first wrong value. `finetune` takes any values instead, and names all the wrong ones itself.
fn parse(typed: &[OsString]) -> Result<ArgMatches> {
    let command_line = || [OsString::from("hasten")].into_iter().chain(typed.iter().cloned());
    let error = match command().try_get_matches_from(command_line()) {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    let lenient = command().mut_subcommand("finetune", |finetune| finetune.mut_args(accept_any_value));
    let lenient_error = match lenient.try_get_matches_from(command_line()) {
        Ok(matches) => return Ok(matches),
        Err(error) => error,
    };
    // clap would suggest any flag that looks alike, also for another tool's flag.
    if typed.first().is_some_and(|name| name == "finetune")
        && lenient_error.kind() == ErrorKind::UnknownArgument
        && let Some(flag) = lenient_error.get(ContextKind::InvalidArg)
        && let Some(key) = flag.to_string().strip_prefix("--")
    {
        Options::check_key(key)?;
    }
    exit_with(&error)
}

fn accept_any_value(flag: Arg) -> Arg {
    let is_option = Options::flags().iter().any(|option| option.get_id() == flag.get_id());
    if is_option { flag.value_parser(value_parser!(OsString)) } else { flag }
}

/// Prints clap's error, or the help or the version that stands in for one.
fn exit_with(error: &clap::Error) -> ! {
    if !error.use_stderr() {
        error.exit();
    }
    // The message quotes what was typed, which a glob may have taken from a file's name, so `note` must escape it.
    let message = error.render().to_string();
    match message.trim_end().strip_prefix("error: ") {
        Some(cause) => hasten::torch::note_error(cause),
        None => note(message.trim_end()),
    }
    std::process::exit(error.exit_code())
}

fn parse_and_run(typed: &[OsString]) -> Result<u8> {
    match parse(typed)?.subcommand() {
        Some((name, matches)) => run(name, matches, typed),
        None => Ok(SUCCESS),
    }
}

/// Runs the command on the arguments after its name, and gives the exit status. It may also end the process itself.
pub fn main(typed: &[OsString]) -> u8 {
    match parse_and_run(typed) {
        Ok(status) => {
            // Not after a failure, when the other ranks may never come.
            hasten::torch::internal::destroy_dropped_groups();
            status
        }
        Err(Error::Interrupted { signal, message }) => {
            if is_main() {
                note(format_args!("The run was {message}"));
            }
            128 + signal as u8
        }
        Err(error) => failure::report(&error),
    }
}
