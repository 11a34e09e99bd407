//! `sdp completions`: scripts that teach a shell the programs' flags.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::{Shell, generate};

use super::{Sdp, SdpRr, SdpStream};
use crate::program::say;

#[derive(clap::Args)]
pub struct Args {
    /// The shell to write them for
    shell: Shell,
    /// Only this program's, for shells that want a file for each
    #[arg(value_parser = ["sdp", "sdp_rr", "sdp_stream"])]
    program: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut script = Vec::new();
    for mut command in [Sdp::command(), SdpRr::command(), SdpStream::command()] {
        let name = command.get_name().to_owned();
        if args.program.as_ref().is_none_or(|program| *program == name) {
            generate(args.shell, &mut command, name, &mut script);
        }
    }
    say(String::from_utf8(script)?)
}
