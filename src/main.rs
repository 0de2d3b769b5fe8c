//! The `seedbank` command.

fn main() -> std::process::ExitCode {
    seedbank::cli::main(std::env::args_os()).into()
}
