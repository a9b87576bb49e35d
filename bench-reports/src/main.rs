//! The `gdrkit` program.

fn main() -> std::process::ExitCode {
    gdrkit_bench::commands::main()
}
