//! Many connections at once: the poll loop, `mio`, tokio, statistics, and what a server must survive.

mod diag;
mod examples;
mod faults;
mod http;
mod limits;
mod mio_events;
mod namespaces;
mod poll_loop;
mod roce;
mod short_connections;
mod statistics;
mod support;
mod tokio_beside_tcp;
mod tokio_parity;
mod tokio_streams;
mod wake_ups;
