//! The socket API, on the fabric that the environment chooses.

mod paths;
