//! The values of settings, and their spellings in flags and in the environment.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use sdp_fabric::Kind;

/// Text that is not a value of a setting.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} is not {expected}")]
pub struct InvalidSetting {
    value: String,
    expected: &'static str,
}

impl InvalidSetting {
    pub(crate) fn new(value: &str, expected: &'static str) -> Self {
        Self { value: value.into(), expected }
    }
}

macro_rules! keyword_setting {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$about])* $variant,)*
        }

        impl FromStr for $name {
            type Err = InvalidSetting;

            fn from_str(text: &str) -> Result<Self, InvalidSetting> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(InvalidSetting::new(text, concat!("one of:", $(" ", $word),*))),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)*
                })
            }
        }
    };
}

macro_rules! define_transport {
    ($($(#[$doc:meta])* $variant:ident = $number:literal, $name:literal, $fabric:path;)*) => {
        keyword_setting! {
            /// The fabric to use. There is never a silent fallback to TCP.
            Transport {
                /// `shm` to this host and `verbs` to any other. A listener accepts on both.
                #[default]
                Auto = "auto",
                $($(#[$doc])* $variant = $name,)*
            }
        }

        impl Transport {
            /// The fabric that it names, or `None` for `Auto`.
            pub fn kind(self) -> Option<Kind> {
                match self {
                    Self::Auto => None,
                    $(Self::$variant => Some(Kind::$variant),)*
                }
            }

            /// `Auto` for the simulator, which no setting names.
            pub(crate) fn of(kind: Kind) -> Self {
                match kind {
                    $(Kind::$variant => Self::$variant,)*
                    _ => Self::Auto,
                }
            }
        }
    };
}

sdp_fabric::fabric_table!(define_transport);

keyword_setting! {
    /// How stream bytes move.
    Path {
        /// By the size of each write.
        #[default]
        Auto = "auto",
        /// Copied into Sends, and out of receive buffers.
        BCopy = "bcopy",
        /// Gathered into Sends from the writer's pages.
        BZCopy = "bzcopy",
        /// The reader pulls them with RDMA Read.
        ReadZCopy = "read-zcopy",
        /// The writer pushes them with RDMA Write, into buffers that the stack allocated.
        WriteZCopy = "write-zcopy",
    }
}

keyword_setting! {
    /// Which messages an end may send.
    Profile {
        /// All of them.
        #[default]
        Full = "full",
        /// Only what the Linux kernel driver accepts: no modes, and no Write ZCopy.
        Legacy = "legacy",
    }
}

/// How long a blocking call spins before it sleeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecvPoll {
    /// Not at all: `off`.
    Off,
    /// This long: `50us`, `2ms`.
    For(Duration),
    /// It never sleeps: `forever`.
    Forever,
    /// For as long as spinning pays: `adaptive`.
    #[default]
    Adaptive,
}

impl FromStr for RecvPoll {
    type Err = InvalidSetting;

    fn from_str(text: &str) -> Result<Self, InvalidSetting> {
        Ok(match text.trim().to_ascii_lowercase().as_str() {
            "off" | "0" => Self::Off,
            "forever" => Self::Forever,
            "adaptive" => Self::Adaptive,
            time => Self::For(humantime::parse_duration(time).map_err(|_| {
                InvalidSetting::new(text, "off, forever, adaptive, or a time such as 50us")
            })?),
        })
    }
}

impl fmt::Display for RecvPoll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.pad("off"),
            Self::For(time) => {
                f.pad(&humantime::format_duration(*time).to_string().replace(' ', ""))
            }
            Self::Forever => f.pad("forever"),
            Self::Adaptive => f.pad("adaptive"),
        }
    }
}
