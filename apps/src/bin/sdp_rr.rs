//! The `sdp_rr` program.

fn main() -> std::process::ExitCode {
    sdp_apps::sdp_rr()
}
