//! Tests of the wire format and of the state machine.

mod exhaustive;
mod golden;
mod malformed;
mod races;
mod talk;
mod upgrade;
mod violations;
