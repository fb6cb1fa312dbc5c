//! The `d2hu` command. Everything that it does is in the library.

fn main() -> std::process::ExitCode {
    d2hu::cli::main()
}
