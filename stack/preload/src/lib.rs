//! `libsdp_preload.so`: the C library's socket calls, carried over SDP. It has no Rust API.
//!
//! Every socket that the program holds is a real kernel TCP socket, which keeps its flags and
//! options. The `table` knows which of them have a `Carrier`, which moves the bytes instead of the
//! kernel. Carriers never wait: `transfer`, `wait` and `epoll` do that for all of them.

mod address;
mod calls;
mod carrier;
mod config;
mod dial;
mod epoll;
mod fork;
mod guard;
mod heap;
mod imports;
mod kernel;
mod limits;
mod link;
mod listener;
mod log;
mod private;
mod process;
mod real;
mod report;
mod sandbox;
mod sanitizer;
mod shared;
mod signals;
mod socket;
mod switch;
mod table;
mod threads;
mod transfer;
mod upgrade;
mod wait;
