//! Sockets Direct Protocol streams.
