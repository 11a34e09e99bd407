//! Many connections at once: the poll loop, `mio`, tokio, statistics, and what a server must survive.

mod diag;
mod examples;
mod faults;
mod mio_events;
mod poll_loop;
mod statistics;
mod support;
mod tokio_streams;
mod wake_ups;
