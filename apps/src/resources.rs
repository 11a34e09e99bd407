//! What this process uses and may use: CPU, memory and descriptors.

use std::{fs, io};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::units::Pair;

/// User and system time of all threads so far.
pub fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The CPUs that the calling thread may run on.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Where to pin two ends on this host: the first CPU available, and the next one that is not a
/// second thread of the same core.
pub fn default_cpus() -> io::Result<Pair> {
    let allowed = allowed_cpus()?;
    let core = |cpu: &usize| {
        fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()
    };
    let first_core = allowed.first().and_then(core);
    let other_core = allowed.iter().find(|cpu| core(cpu) != first_core);
    Ok(Pair(allowed.first().copied(), other_core.or(allowed.get(1)).or(allowed.first()).copied()))
}

pub fn check_cpu(cpu: usize) -> Result<()> {
    let allowed = allowed_cpus()?;
    ensure!(allowed.contains(&cpu), "CPU {cpu} is not among those available: {allowed:?}");
    Ok(())
}

/// Raises the soft limit on descriptors to the hard one, and checks that `connections` fit.
pub fn make_room_for(connections: usize) -> Result<()> {
    const OTHER_DESCRIPTORS: u64 = 24;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on descriptors")?;
    let limit = maximum.unwrap_or(u64::MAX);
    ensure!(
        connections as u64 + OTHER_DESCRIPTORS <= limit,
        "{connections} connections do not fit the limit of {limit} descriptors; raise `ulimit -Hn`"
    );
    Ok(())
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Footprint {
    /// Shared pages included.
    pub resident_bytes: u64,
    pub descriptors: u64,
}

impl Footprint {
    pub fn now() -> Result<Self> {
        let statm = fs::read_to_string("/proc/self/statm").context("/proc/self/statm")?;
        let pages: u64 = statm.split(' ').nth(1).context("/proc/self/statm is short")?.parse()?;
        let listed = fs::read_dir("/proc/self/fd").context("/proc/self/fd")?.count() as u64;
        Ok(Self {
            resident_bytes: pages * rustix::param::page_size() as u64,
            // One of them is the listing's own.
            descriptors: listed - 1,
        })
    }
}
