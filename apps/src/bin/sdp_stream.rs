//! The `sdp_stream` program.

fn main() -> std::process::ExitCode {
    sdp_apps::sdp_stream()
}
