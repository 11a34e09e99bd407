//! The outcomes of a sweep, as a table or as JSON.

use std::io::{self, Write};

use serde_json::{Map, Value, json};
use sockets_direct::{PathBytes, Stats};
use tabwriter::{Alignment, TabWriter};

use super::{Model, Outcome, Workload};

/// A figure that an [`Outcome`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// Gigabits read per second.
    Throughput,
    /// Microseconds for each round trip, or for each write of a stream.
    Latency,
    /// Microseconds of processor time, at both ends together.
    Cpu,
    /// Messages of both ends.
    Messages,
    /// Those of them that carried nothing but credits.
    Updates,
}

impl Metric {
    /// Its name and unit.
    pub fn title(self) -> &'static str {
        match self {
            Self::Throughput => "Gbit/s",
            Self::Latency => "us each",
            Self::Cpu => "CPU us",
            Self::Messages => "messages",
            Self::Updates => "credit updates",
        }
    }
}

impl Outcome {
    /// One of its figures. After a stall it is NaN.
    pub fn measure(&self, metric: Metric) -> f64 {
        let seconds = self.time.as_secs_f64();
        match (metric, self.workload) {
            _ if self.stall.is_some() => f64::NAN,
            (Metric::Throughput, _) => self.bytes as f64 * 8e-9 / seconds.max(1e-9),
            (
                Metric::Latency,
                Workload::Stream { count, .. } | Workload::RoundTrips { count, .. },
            ) => seconds * 1e6 / count.max(1) as f64,
            (Metric::Latency, _) => seconds * 1e6,
            (Metric::Cpu, _) => (self.cpu[0] + self.cpu[1]).as_secs_f64() * 1e6,
            (Metric::Messages, _) => self.sum(|stats| stats.messages_sent.total()) as f64,
            (Metric::Updates, _) => self.sum(|stats| stats.credit_updates) as f64,
        }
    }

    fn sum(&self, count: impl Fn(&Stats) -> u64) -> u64 {
        self.stats.iter().map(count).sum()
    }

    fn bytes_by_path(&self) -> [(&'static str, u64); 4] {
        let sent = |path: fn(&PathBytes) -> u64| self.sum(|stats| path(&stats.sent));
        [
            ("bcopy", sent(|bytes| bytes.bcopy)),
            ("bzcopy", sent(|bytes| bytes.bzcopy)),
            ("read_zcopy", sent(|bytes| bytes.read_zcopy)),
            ("write_zcopy", sent(|bytes| bytes.write_zcopy)),
        ]
    }

    /// The credit bound says nothing of RDMA, or of a workload that waits for other things.
    fn binding_credit_bound(&self) -> Option<f64> {
        let uses_rdma = self.sum(|stats| stats.sent.read_zcopy + stats.sent.write_zcopy) > 0;
        (matches!(self.workload, Workload::Stream { .. }) && !uses_rdma)
            .then_some(self.credit_bound)
    }
}

/// Outcomes, each under the values of the settings that were varied.
#[derive(Clone, Debug)]
pub struct Report {
    pub(super) title: String,
    pub(super) settings: Vec<String>,
    pub(super) rows: Vec<(Vec<String>, Outcome)>,
}

impl Report {
    /// `settings` names what is varied. A plot has the last of them on its horizontal axis, and a
    /// line for each combination of the others.
    pub fn new(title: impl Into<String>, settings: &[&str]) -> Self {
        Self {
            title: title.into(),
            settings: settings.iter().map(|&name| name.into()).collect(),
            rows: Vec::new(),
        }
    }

    /// A title that gives a model's main figures.
    pub fn describe(model: &Model) -> String {
        let Model { bandwidth, delay, copy_rate, register_call_cost, register_page_cost, .. } =
            model;
        format!(
            "{} Gbit/s, delay {delay:?}, copying {} GB/s, registering {register_call_cost:?} + {register_page_cost:?} a page",
            *bandwidth as f64 / 1e9,
            *copy_rate as f64 / 1e9,
        )
    }

    /// Adds an outcome.
    ///
    /// # Panics
    /// Unless there is one value for each setting.
    pub fn add(&mut self, values: &[&dyn ToString], outcome: Outcome) {
        assert_eq!(values.len(), self.settings.len(), "each setting needs one value");
        self.rows.push((values.iter().map(|value| value.to_string()).collect(), outcome));
    }

    /// Writes a table.
    pub fn write_table(&self, mut out: impl Write) -> io::Result<()> {
        use Metric::{Cpu, Latency, Messages, Throughput, Updates};
        const COLUMNS: [(Metric, usize); 5] =
            [(Throughput, 2), (Latency, 2), (Cpu, 0), (Messages, 0), (Updates, 0)];
        writeln!(out, "SIMULATED: {}", self.title)?;
        let mut table = TabWriter::new(out).alignment(Alignment::Right);
        let titles =
            COLUMNS.iter().map(|(metric, _)| metric.title()).chain(["credit bound", "main path"]);
        let titles: Vec<_> = self.settings.iter().map(String::as_str).chain(titles).collect();
        writeln!(table, "{}\t", titles.join("\t"))?;
        for (values, outcome) in &self.rows {
            if outcome.stall.is_some() {
                writeln!(
                    table,
                    "{}\tstalled{}",
                    values.join("\t"),
                    "\t".repeat(COLUMNS.len() + 2)
                )?;
                continue;
            }
            let mut cells = values.clone();
            cells.extend(
                COLUMNS.map(|(metric, decimals)| format!("{:.decimals$}", outcome.measure(metric))),
            );
            cells.push(
                outcome
                    .binding_credit_bound()
                    .map_or("-".into(), |bound| format!("{:.2}", bound / 1e9)),
            );
            cells.extend(
                outcome
                    .bytes_by_path()
                    .into_iter()
                    .rev()
                    .max_by_key(|path| path.1)
                    .map(|path| path.0.replace('_', "-")),
            );
            writeln!(table, "{}\t", cells.join("\t"))?;
        }
        for (values, outcome) in &self.rows {
            if let Some(stall) = &outcome.stall {
                writeln!(
                    table,
                    "{} stalled after {} bytes: {stall}",
                    values.join(", "),
                    outcome.bytes
                )?;
            }
        }
        table.flush()
    }

    /// Writes one JSON object, on one line.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        let run = |(values, outcome): &(Vec<String>, Outcome)| {
            let typed =
                |value: &String| value.parse::<u64>().map_or_else(|_| json!(value), Value::from);
            json!({
                "settings": self.settings.iter().cloned().zip(values.iter().map(typed)).collect::<Map<_, _>>(),
                "seconds": outcome.time.as_secs_f64(),
                "stall": outcome.stall,
                "bytes": outcome.bytes,
                "bits_per_second": outcome.measure(Metric::Throughput) * 1e9,
                "seconds_each": outcome.measure(Metric::Latency) / 1e6,
                "credit_bound_bits_per_second": outcome.binding_credit_bound(),
                "cpu_seconds": outcome.cpu.map(|time| time.as_secs_f64()),
                "messages": outcome.sum(|stats| stats.messages_sent.total()),
                "credit_updates": outcome.sum(|stats| stats.credit_updates),
                "credit_stalls": outcome.sum(|stats| stats.credit_stalls),
                "bytes_by_path": outcome.bytes_by_path().into_iter().map(|(path, bytes)| (path.into(), bytes.into())).collect::<Map<_, _>>(),
            })
        };
        let runs: Vec<_> = self.rows.iter().map(run).collect();
        writeln!(out, "{}", json!({ "simulated": true, "title": self.title, "runs": runs }))
    }
}
