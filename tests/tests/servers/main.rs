//! Many connections at once: the poll loop, `mio`, tokio, statistics, and what a server must survive.

mod examples;
mod mio_events;
mod poll_loop;
mod support;
mod tokio_streams;
