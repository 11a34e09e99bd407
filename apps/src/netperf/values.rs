//! The values that netperf's flags take.

use std::str::FromStr;

use clap::ValueEnum;

use crate::plan::{Length, Test};
use crate::units::{quantity, seconds};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum TestName {
    SdpStream,
    SdpMaerts,
    SdpRr,
    SdpCrr,
    TcpStream,
    TcpMaerts,
    TcpRr,
    TcpCrr,
}

impl TestName {
    pub fn test(self) -> Test {
        match self {
            Self::SdpStream | Self::TcpStream => Test::Stream,
            Self::SdpMaerts | Self::TcpMaerts => Test::Maerts,
            Self::SdpRr | Self::TcpRr => Test::Rr,
            Self::SdpCrr | Self::TcpCrr => Test::Crr,
        }
    }

    pub fn is_tcp(self) -> bool {
        matches!(self, Self::TcpStream | Self::TcpMaerts | Self::TcpRr | Self::TcpCrr)
    }
}

/// A name or address, and perhaps `,4` or `,6`.
#[derive(Clone, Debug)]
pub struct HostName {
    pub name: String,
    pub ipv6: Option<bool>,
}

impl FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, family) = text.split_once(',').unwrap_or((text, ""));
        let ipv6 = match family.to_lowercase().trim_start_matches("af_") {
            "" | "0" | "unspec" => None,
            "4" | "inet" | "ipv4" => Some(false),
            "6" | "inet6" | "ipv6" => Some(true),
            _ => return Err(format!("{family:?} is not an address family; use 4 or 6")),
        };
        if name.is_empty() {
            return Err("the host is missing".into());
        }
        Ok(Self { name: name.into(), ipv6 })
    }
}

/// `first[,second]`, where a lone value sets only the first.
pub fn first_and_second<A: FromStr, B: FromStr>(text: &str) -> Result<(A, Option<B>), String> {
    fn number<T: FromStr>(text: &str) -> Result<T, String> {
        text.parse().map_err(|_| format!("{text:?} is not a number in the range of this flag"))
    }
    let (first, second) = text.split_once(',').unwrap_or((text, ""));
    Ok((number(first)?, (!second.is_empty()).then(|| number(second)).transpose()?))
}

pub fn length(text: &str) -> Result<Length, String> {
    match text.strip_prefix('-') {
        Some(count) => quantity(count).map(Length::Count),
        None => seconds(text).map(Length::Time),
    }
}

/// What `-f` chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    pub name: &'static str,
    /// `None` counts transactions.
    pub bytes: Option<u64>,
}

impl Unit {
    pub const TRANSACTIONS: Self = Self { name: "Trans", bytes: None };
    pub const MEGABITS: Self = Self { name: "10^6bits", bytes: Some(125_000) };
}

impl FromStr for Unit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, bytes) = match text {
            "x" => return Ok(Self::TRANSACTIONS),
            "m" => return Ok(Self::MEGABITS),
            "k" => ("10^3bits", 125),
            "g" => ("10^9bits", 125_000_000),
            "K" => ("KBytes", 1 << 10),
            "M" => ("MBytes", 1 << 20),
            "G" => ("GBytes", 1 << 30),
            _ => return Err("the units are k, m, g, K, M, G and x".into()),
        };
        Ok(Self { name, bytes: Some(bytes) })
    }
}
