//! A peer that follows a script: it sends any message, legal or not, and expects replies.
//!
//! ```text
//! send Data data="hello"
//! expect stream data="hello"
//! send Data mseq=+1 payload=10   # skips a number
//! expect disconnect
//! ```
//!
//! `docs/scripts.md` describes the language.

mod handshake;
pub(crate) mod layout;
mod parse;
mod peer;
mod run;
mod transfers;

use std::io::Read;

pub use handshake::Venue;
pub(crate) use parse::{Action, Step};

/// Longer scripts are refused.
const MAX_LEN: u64 = 16 << 20;

/// A parsed script.
#[derive(Clone, Debug)]
pub struct Script {
    pub(crate) steps: Vec<Step>,
}

/// A mistake in a script, or a step that failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {reason}")]
#[non_exhaustive]
pub struct Error {
    /// The line, counted from 1.
    pub line: usize,
    /// What went wrong there.
    pub reason: String,
}

impl Script {
    /// Reads a script in UTF-8.
    pub fn parse(input: impl Read) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let outcome = input.take(MAX_LEN + 1).read_to_end(&mut bytes);
        let error_at = |offset: usize, reason: String| Error {
            line: bytes[..offset].split(|&byte| byte == b'\n').count(),
            reason,
        };
        match outcome {
            Err(error) => return Err(error_at(bytes.len(), error.to_string())),
            Ok(len) if len as u64 > MAX_LEN => {
                return Err(error_at(len, "the script is longer than 16 MiB".into()));
            }
            Ok(_) => {}
        }
        let text = str::from_utf8(&bytes).map_err(|error| {
            error_at(error.valid_up_to(), "the script is not UTF-8 text".into())
        })?;
        parse::steps(text.trim_start_matches('\u{FEFF}')).map(|steps| Self { steps })
    }

    /// Plays the script, and stops at the first step that fails. `trace` hears of every message.
    pub fn run(&self, venue: &mut Venue, trace: &mut dyn FnMut(&str)) -> Result<(), Error> {
        run::play(&self.steps, venue, trace)
    }
}

/// Why a step failed.
enum Failure {
    /// Not what the script wanted. `try` lets it pass.
    Unmet(String),
    /// The endpoint sent what no script could make right.
    Misbehaved(String),
}

impl<T: Into<String>> From<T> for Failure {
    fn from(reason: T) -> Self {
        Self::Unmet(reason.into())
    }
}
