//! netperf's `-i` and `-I`: repeating a test until its means are known closely enough.

use anyhow::{Result, ensure};
use distrs::StudentsT;
use serde::{Deserialize, Serialize};

use super::flags::Flags;
use crate::client::Outcome;
use crate::plan::Test;
use crate::units::Pair;

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub level: u8,
    /// The whole width of the interval, in percent of the mean.
    pub width: f64,
    pub fewest: usize,
    pub most: usize,
    local_cpu: bool,
    remote_cpu: bool,
}

/// The widths reached, in percent of each mean.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Confidence {
    pub level: u8,
    pub met: bool,
    pub rate_width: f64,
    pub local_cpu_width: Option<f64>,
    pub remote_cpu_width: Option<f64>,
}

impl Target {
    pub fn of(flags: &Flags) -> Result<Option<Self>> {
        if flags.iterations.is_none() && flags.confidence.is_none() {
            return Ok(None);
        }
        let (level, width) = flags.confidence.unwrap_or((99, None));
        let width = width.unwrap_or(5.0);
        ensure!(level == 95 || level == 99, "the level of -I is 95 or 99, not {level}");
        ensure!(width > 0.0 && width.is_finite(), "the width of -I must be above 0");
        let Pair(most, fewest) = flags.iterations.unwrap_or_default();
        let most = most.unwrap_or(10).clamp(3, 30);
        let fewest = fewest.unwrap_or(3).clamp(3, most);
        let (local_cpu, remote_cpu) = (flags.output.local_cpu, flags.output.remote_cpu);
        Ok(Some(Self { level, width, fewest, most, local_cpu, remote_cpu }))
    }

    /// `None` while there are too few runs to have a spread.
    pub fn reached(&self, test: Test, runs: &[Outcome]) -> Option<Confidence> {
        let width = |total: &dyn Fn(&Outcome) -> f64| {
            let samples: Vec<_> = runs.iter().map(|run| total(run) / run.seconds).collect();
            relative_width(self.level, &samples)
        };
        let rate_width = width(&|run| run.units(test) as f64)?;
        let local_cpu_width = width(&|run| run.cpu_seconds.local).filter(|_| self.local_cpu);
        let remote_cpu_width = width(&|run| run.cpu_seconds.remote).filter(|_| self.remote_cpu);
        let widths = [Some(rate_width), local_cpu_width, remote_cpu_width];
        let met =
            runs.len() >= self.fewest && widths.into_iter().flatten().all(|w| w <= self.width);
        Some(Confidence { level: self.level, met, rate_width, local_cpu_width, remote_cpu_width })
    }
}

fn relative_width(level: u8, samples: &[f64]) -> Option<f64> {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let variance =
        samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let t = || StudentsT::ppf(0.5 + f64::from(level) / 200.0, count - 1.0);
    let width =
        || if variance == 0.0 { 0.0 } else { 200.0 * t() * (variance / count).sqrt() / mean };
    (samples.len() > 1).then(width)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_width_follows_students_t() {
        // Mean 100 and deviation 1, where the tables give t = 4.303 and 9.925.
        let samples = [99.0, 100.0, 101.0];
        for (level, t) in [(95, 4.303), (99, 9.925)] {
            let width = relative_width(level, &samples).unwrap();
            assert!((width - 2.0 * t / 3f64.sqrt()).abs() < 0.01, "{width}");
        }
        assert_eq!(relative_width(99, &[1.0]), None);
    }
}
