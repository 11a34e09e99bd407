//! The real wake-up code, with models of the kernel around it. Loom reports a lost wake-up as a
//! deadlock.

mod kernel;
mod mailbox;
#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../../stack/socket/src/runtime/parker/flag.rs"]
mod park_flag;
mod shm;
#[allow(dead_code, reason = "the models need only part of it")]
#[path = "../../../../stack/fabric/src/shm/wake.rs"]
mod wake;

/// Checks every interleaving with up to this many preemptions, or as many as `LOOM_MAX_PREEMPTIONS`
/// says.
fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}
