//! The programs `sdp`, `sdp_rr` and `sdp_stream`. This library exists to share their code, and
//! offers only their entry points.

mod client;
mod commands;
mod control;
mod counts;
mod exporter;
mod load;
mod netperf;
mod peer;
mod plan;
mod process;
mod program;
mod report;
mod resources;
mod server;
mod settings;
mod socket;
mod units;

pub use commands::{sdp, sdp_rr, sdp_stream};
