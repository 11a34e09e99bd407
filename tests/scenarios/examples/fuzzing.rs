//! Helps with the fuzz targets.
//!
//! - `fuzzing corpus FOLDER` writes each target's first inputs to a folder of its name.
//! - `fuzzing replay TARGET INPUT...` runs inputs. A failure prints the last calls and messages.
//! - `fuzzing script INPUT` prints the peer's part of a `hostile` input, for `sdp script`.

use std::path::Path;
use std::{env, fs, io};

use sdp_scenarios::{Choices, TARGETS, hostile};

fn main() -> io::Result<()> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [command, folder] if command == "corpus" => {
            for target in TARGETS {
                let folder = Path::new(folder).join(target.name);
                fs::create_dir_all(&folder)?;
                for (number, input) in (target.inputs)().iter().enumerate() {
                    fs::write(folder.join(format!("generated-{number}")), input)?;
                }
            }
        }
        [command, name, inputs @ ..] if command == "replay" => {
            let target = TARGETS.iter().find(|target| target.name == name);
            let run = target.ok_or(io::Error::other("no such target"))?.run;
            for input in inputs {
                run(&fs::read(input)?);
            }
        }
        [command, input] if command == "script" => {
            hostile::play(&mut Choices::following(&fs::read(input)?), &mut |line| {
                println!("{line}")
            });
        }
        _ => {
            return Err(io::Error::other(
                "use `corpus FOLDER`, `replay TARGET INPUT...` or `script INPUT`",
            ));
        }
    }
    Ok(())
}
