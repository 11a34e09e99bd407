//! What a dump consists of.

use std::fmt;
use std::time::Duration;

use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::fields::{self, Fields, Value};

/// An end of a connection. `A` is the connector, or the first to speak if the handshake is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type says what each is")]
pub enum Side {
    A,
    B,
}

impl Side {
    pub(super) fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }
}

/// What a record tells of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A connection was first seen. The fields `a` and `b` are its ends' addresses.
    Connection,
    /// A datagram of the connection manager.
    Cm,
    /// Another management datagram.
    Mad,
    /// An SDP message, Hello and HelloAck included.
    Message,
    /// An RDMA operation, or the transport's refusal of a packet.
    Transport,
    /// A broken rule. The record's name is the rule's.
    Violation,
    /// Something that the capture lacks.
    Note,
}

/// One line of a dump.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The frame in which it began, counted from 1. Zero outside a capture.
    pub frame: u64,
    /// That frame's time since the first frame.
    pub time: Duration,
    /// The connection, counted from 1.
    pub connection: Option<u64>,
    /// The sender.
    pub from: Option<Side>,
    /// What it tells of.
    pub kind: Kind,
    /// The name of the message, operation or rule.
    pub name: String,
    /// Its fields. A violation or a note has only `text`.
    pub fields: Fields,
    /// The credits of A and B after a message, counting every message captured so far.
    pub credits: [Option<u32>; 2],
}

impl Record {
    pub(super) fn new(kind: Kind, name: impl ToString, fields: Fields) -> Self {
        let (name, credits) = (name.to_string(), [None; 2]);
        Self {
            frame: 0,
            time: Duration::ZERO,
            connection: None,
            from: None,
            kind,
            name,
            fields,
            credits,
        }
    }

    pub(super) fn remark(kind: Kind, name: &str, text: impl ToString) -> Self {
        Self::new(kind, name, vec![("text", Value::text(text))])
    }

    /// The value of a field.
    pub fn field(&self, name: &str) -> Option<&Value> {
        self.fields.iter().find(|field| field.0 == name).map(|field| &field.1)
    }

    /// The name and the fields, but for those in `omitted`.
    pub(super) fn label(&self, omitted: &[&str]) -> String {
        match (self.kind, self.field("text")) {
            (Kind::Violation, Some(text)) => format!("VIOLATION of {}: {text}", self.name),
            (_, Some(text)) => format!("note: {text}"),
            _ => {
                let mut fields = self.fields.clone();
                fields.retain(|field| !omitted.contains(&field.0));
                format!("{} {}", self.name, fields::spell(&fields)).trim_end().into()
            }
        }
    }

    pub(super) fn spelled_credits(&self) -> Option<[String; 2]> {
        let spell =
            |credits: Option<u32>| credits.map_or("?".into(), |credits| credits.to_string());
        (self.credits != [None; 2]).then(|| self.credits.map(spell))
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.frame > 0 {
            let connection = self.connection.map(|number| format!("#{number}")).unwrap_or_default();
            let arrow = self.from.map_or("", |side| ["A>B", "B>A"][side as usize]);
            write!(
                f,
                "{:>6} {:>13.9} {connection:<3} {arrow:<3} ",
                self.frame,
                self.time.as_secs_f64()
            )?;
        }
        f.write_str(&self.label(&[]))?;
        self.spelled_credits().map_or(Ok(()), |[a, b]| write!(f, "  [credits A={a} B={b}]"))
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("kind", &format!("{:?}", self.kind).to_lowercase())?;
        if self.frame > 0 {
            map.serialize_entry("frame", &self.frame)?;
            map.serialize_entry("time", &self.time.as_secs_f64())?;
            map.serialize_entry("connection", &self.connection)?;
            map.serialize_entry("from", &self.from.map(|side| ["A", "B"][side as usize]))?;
        }
        map.serialize_entry("name", &self.name)?;
        for (name, value) in &self.fields {
            map.serialize_entry(name, value)?;
        }
        if self.credits != [None; 2] {
            map.serialize_entry("credits", &self.credits)?;
        }
        map.end()
    }
}

/// The totals of a capture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Frames of every kind.
    pub frames: u64,
    /// Frames that are neither RoCE nor InfiniBand.
    pub other_frames: u64,
    /// Packets that were dropped because they had been seen before.
    pub retransmissions: u64,
    /// SDP connections.
    pub connections: u64,
    /// SDP messages.
    pub messages: u64,
    /// Broken rules.
    pub violations: u64,
    /// Things that the capture lacks. With any, the audit was not complete.
    pub notes: u64,
}

impl Summary {
    fn counts(&self) -> [(&'static str, u64); 7] {
        [
            ("frames", self.frames),
            ("other_frames", self.other_frames),
            ("retransmissions", self.retransmissions),
            ("connections", self.connections),
            ("messages", self.messages),
            ("violations", self.violations),
            ("notes", self.notes),
        ]
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "summary: {}",
            fields::spell(&self.counts().map(|(name, count)| (name, Value::Number(count))))
        )
    }
}

impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let counts = self.counts().map(|(name, count)| (name, Value::Number(count)));
        serializer.collect_map([("kind", Value::text("summary"))].into_iter().chain(counts))
    }
}

/// Where in the capture something is.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp {
    pub frame: u64,
    pub time: Duration,
}

/// The connection's number and the sender, if there is one.
pub(super) type Origin = Option<(u64, Side)>;

/// Records that wait to be handed over.
#[derive(Default)]
pub(super) struct Output {
    pub records: Vec<Record>,
    pub summary: Summary,
}

impl Output {
    pub fn push(&mut self, Stamp { frame, time }: Stamp, origin: Origin, record: Record) {
        match record.kind {
            Kind::Message => self.summary.messages += 1,
            Kind::Violation => self.summary.violations += 1,
            Kind::Note => self.summary.notes += 1,
            _ => {}
        }
        let (connection, from) = origin.unzip();
        let from = from.filter(|_| record.kind != Kind::Connection);
        self.records.push(Record { frame, time, connection, from, ..record });
    }

    pub fn note(&mut self, stamp: Stamp, origin: Origin, name: &str, text: impl ToString) {
        self.push(stamp, origin, Record::remark(Kind::Note, name, text));
    }
}
