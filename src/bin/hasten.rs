//! The `hasten` command as a program of its own. The Python package has the same one.

fn main() -> std::process::ExitCode {
    hasten_cli::main(&std::env::args_os().skip(1).collect::<Vec<_>>()).into()
}
