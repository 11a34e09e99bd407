//! Mutates scripted conversations and plays them against a live endpoint.
//!
//! An endpoint may refuse, ignore or end any of them. It fails if it sends a malformed or
//! misnumbered message, or if it no longer completes a handshake afterwards.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use fastrand::Rng;
use sdp_proto::wire::Mid;
use sockets_direct::Transport;

use crate::script::layout::{Field, fields_of};
use crate::script::{self, Action, Script, Step, Venue};

/// The conformance set, whose conversations are mutated unless others are given.
const SEEDS: [&str; 10] = [
    include_str!("../scripts/echo.sdp"),
    include_str!("../scripts/credits.sdp"),
    include_str!("../scripts/half-close.sdp"),
    include_str!("../scripts/src-avail.sdp"),
    include_str!("../scripts/cancel.sdp"),
    include_str!("../scripts/resize.sdp"),
    include_str!("../scripts/modes.sdp"),
    include_str!("../scripts/urgent.sdp"),
    include_str!("../scripts/read-zcopy/send-sm.sdp"),
    include_str!("../scripts/write-zcopy/sink-avail.sdp"),
];

/// A mutated conversation seldom gets the reply that it waits for.
const STEP_TIMEOUT: &str = "timeout 10ms\n";
const MAX_REPEATS: u64 = 200;
const PROBE: &str = "expect hello\n";
const MAX_FINDINGS: usize = 20;

/// A bounded run against one endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Campaign {
    /// The endpoint. It must take one connection after another.
    pub address: SocketAddr,
    /// The fabric.
    pub transport: Transport,
    /// The same seed gives the same conversations.
    pub seed: u64,
    /// No conversation starts after this long.
    pub time: Duration,
    /// The most conversations.
    pub conversations: u64,
    /// What to mutate. If empty, the conformance set.
    pub scripts: Vec<Script>,
}

/// A failure of the endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The conversation that showed it, counted from 1.
    pub conversation: u64,
    /// What happened.
    pub reason: String,
    /// A script that plays it again.
    pub script: String,
}

/// What a campaign did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// Conversations played.
    pub conversations: u64,
    /// Messages and RDMA operations sent.
    pub sent: u64,
    /// Messages received.
    pub received: u64,
    /// At most 20. The campaign ends early with that many, or once the endpoint is gone.
    pub findings: Vec<Finding>,
}

/// Why a campaign could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A plain handshake failed.
    #[error("{0}")]
    Unreachable(String),
    /// A first handshake worked, and a second did not.
    #[error("the endpoint must take one connection after another, but the second gave: {0}")]
    OneShot(String),
}

impl Campaign {
    /// Ten seconds with seed 0.
    pub fn new(address: SocketAddr) -> Self {
        let (transport, time) = (Transport::Auto, Duration::from_secs(10));
        Self { address, transport, seed: 0, time, conversations: u64::MAX, scripts: Vec::new() }
    }

    /// Plays conversations until the time or the count is used up.
    pub fn run(&self) -> Result<Outcome, Error> {
        let (mut venue, mut outcome) =
            (Venue::connect(self.address, self.transport), Outcome::default());
        let mut play = |text: &str, outcome: &mut Outcome| {
            parse(text).run(&mut venue, &mut |line| {
                outcome.sent += u64::from(line.starts_with('>'));
                outcome.received += u64::from(line.starts_with('<'));
            })
        };
        play(PROBE, &mut outcome).map_err(|error| Error::Unreachable(error.reason))?;
        play(PROBE, &mut outcome).map_err(|error| Error::OneShot(error.reason))?;
        let (seeds, mut rng, start) = (self.seeds(), Rng::with_seed(self.seed), Instant::now());
        let mut previous = String::new();
        while outcome.conversations < self.conversations
            && start.elapsed() < self.time
            && outcome.findings.len() < MAX_FINDINGS
        {
            outcome.conversations += 1;
            let text = mutant(&seeds, &mut rng);
            let (misbehaviour, absence) =
                (play(&text, &mut outcome).err(), play(PROBE, &mut outcome).err());
            let steps = match absence {
                // An endpoint that is dying may still have answered the probe before this one.
                Some(_) => format!("{previous}{text}reconnect\nsleep 200ms\n{PROBE}"),
                None => text.clone(),
            };
            if let Some(script::Error { reason, .. }) = absence.clone().or(misbehaviour) {
                let (seed, conversation) = (self.seed, outcome.conversations);
                let script =
                    format!("# Seed {seed}, conversation {conversation}: {reason}\n{steps}");
                outcome.findings.push(Finding { conversation, reason, script });
            }
            if absence.is_some() {
                break;
            }
            previous = text + "reconnect\nupdates on\n";
        }
        Ok(outcome)
    }

    fn seeds(&self) -> Vec<Vec<Line>> {
        let scripts =
            if self.scripts.is_empty() { SEEDS.map(parse).into() } else { self.scripts.clone() };
        let conversations = scripts
            .iter()
            .flat_map(|script| script.steps.split(|step| matches!(step.action, Action::Reconnect)));
        conversations.map(|steps| steps.iter().filter_map(Line::of).collect()).collect()
    }
}

fn parse(text: &str) -> Script {
    Script::parse(text.as_bytes())
        .unwrap_or_else(|error| panic!("the fuzzer wrote a bad script: {error}\n{text}"))
}

/// A step, kept as words so that what is saved is what was played.
#[derive(Clone)]
struct Line {
    repeats: u64,
    words: Vec<String>,
    /// The message whose fields can be added to the words.
    mid: Option<Mid>,
}

impl Line {
    /// Steps that only pass time are left out.
    fn of(step: &Step) -> Option<Self> {
        let words = step.words[if step.words[0] == "repeat" { 2 } else { 0 }..].to_vec();
        let mid = match step.action {
            Action::Timeout(_)
            | Action::Sleep(_)
            | Action::ExpectSilence(_)
            | Action::Refuse
            | Action::Ignore(_) => return None,
            Action::Hello(_) if words.get(1).is_none_or(|word| word != "raw") => Some(Mid::HELLO),
            Action::Send { mid, .. } => mid,
            _ => None,
        };
        Some(Self { repeats: step.repeats.min(MAX_REPEATS), words, mid })
    }

    fn new(text: &str, mid: Option<Mid>) -> Self {
        Self { repeats: 1, words: text.split(' ').map(Into::into).collect(), mid }
    }

    fn is_hello(&self) -> bool {
        self.words[0] == "hello"
    }

    fn spell(&self) -> String {
        let quote = |word: &String| match word.split_once('=') {
            Some(("data", text)) => format!("hex={}", hex::encode(text)),
            _ => word.clone(),
        };
        let repeat =
            if self.repeats == 1 { String::new() } else { format!("repeat {} ", self.repeats) };
        format!("try {repeat}{}\n", self.words.iter().map(quote).collect::<Vec<_>>().join(" "))
    }
}

fn mutant(seeds: &[Vec<Line>], rng: &mut Rng) -> String {
    let (hellos, mut lines): (Vec<_>, Vec<_>) =
        seeds[rng.usize(..seeds.len())].iter().cloned().partition(Line::is_hello);
    let mut hello =
        hellos.into_iter().next().unwrap_or_else(|| Line::new("hello", Some(Mid::HELLO)));
    if rng.u8(..8) == 0 {
        spoil_field(&mut hello, rng);
    }
    lines.push(Line::new("expect any", None));
    for _ in 0..rng.usize(1..=3) {
        let (at, other) = (rng.usize(..lines.len()), rng.usize(..lines.len()));
        let sends: Vec<_> = (0..lines.len()).filter(|&index| lines[index].mid.is_some()).collect();
        match (rng.u8(..12), rng.choice(sends)) {
            (0..=3, Some(send)) => spoil_field(&mut lines[send], rng),
            (4, Some(send)) => lines[send].words.push(format!(
                "{}={}",
                ["payload", "cut"][rng.usize(..2)],
                length(rng)
            )),
            (5, Some(send)) if lines[send].words[0] == "send" => {
                lines[send].words.insert(0, "force".into());
                lines[send].repeats = rng.u64(2..=MAX_REPEATS);
            }
            (6, _) => lines.swap(at, other),
            (7, _) if lines.len() > 1 => drop(lines.remove(at)),
            (8, _) => {
                let donor = &seeds[rng.usize(..seeds.len())];
                lines.splice(
                    at..at,
                    donor.iter().filter(|line| !line.is_hello()).take(rng.usize(1..8)).cloned(),
                );
            }
            _ => lines.insert(at, invention(rng)),
        }
    }
    [STEP_TIMEOUT.into(), hello.spell()].into_iter().chain(lines.iter().map(Line::spell)).collect()
}

fn spoil_field(line: &mut Line, rng: &mut Rng) {
    if let Some(field) = line.mid.and_then(|mid| rng.choice(fields_of(mid))) {
        line.words.push(format!("{}={}", field.name, odd_value(field, rng)));
    }
}

fn odd_value(field: Field, rng: &mut Rng) -> String {
    let most = field.max();
    match rng.u8(..6) {
        0 => "+1".into(),
        1 => "-1".into(),
        2 => [0, most, most / 2, most / 2 + 1][rng.usize(..4)].to_string(),
        3 => rng.u64(..=most).to_string(),
        _ => length(rng).min(most).to_string(),
    }
}

/// Near a length at which something changes.
fn length(rng: &mut Rng) -> u64 {
    [1, 3, 16, 20, 32, 36, 64, 4080, 4096, 32768, 32784][rng.usize(..11)] + rng.u64(..3) - 1
}

fn invention(rng: &mut Rng) -> Line {
    let place = format!("key={} address={}", rng.u32(..4), rng.u64(..2) << 12);
    let text = match rng.u8(..12) {
        0 => format!(
            "send raw {}",
            hex::encode((0..rng.usize(1..64)).map(|_| rng.u8(..)).collect::<Vec<_>>())
        ),
        1 => format!("read size={} {place}", length(rng)),
        2 => format!("write payload={} {place}", length(rng)),
        3 => ["revoke", "disconnect", "updates off", "read", "write payload=100"][rng.usize(..5)]
            .into(),
        _ => {
            let mid = if rng.u8(..8) == 0 {
                Mid(rng.u8(..))
            } else {
                Mid::ALL[rng.usize(..Mid::ALL.len())]
            };
            let has_size = fields_of(mid).iter().any(|field| field.name == "size");
            let size = if has_size { format!(" size={}", length(rng)) } else { String::new() };
            let payload = if mid.allows_payload() { rng.u64(..2) } else { 0 };
            return Line::new(&format!("send {mid}{size} payload={payload}"), Some(mid));
        }
    };
    Line::new(&text, None)
}
