//! The `seedbank` command.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    seedbank::internal::run_command(std::env::args_os(), None).into()
}
