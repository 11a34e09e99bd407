//! What the stack needs of threads and of the process.

pub mod parker;
