//! Tests of the wire format and of the state machine.

mod golden;
mod malformed;
mod quiescence;
mod upgrade;
