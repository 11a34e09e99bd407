//! The `sdp` program.

fn main() -> std::process::ExitCode {
    sdp_apps::sdp(sdp_embed::preload_library!())
}
