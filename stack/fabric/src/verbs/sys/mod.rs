//! Bindings to librdmacm and libibverbs, which are opened at run time. `generate` writes them.

#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
#[cfg(test)]
mod layout;

pub(super) use bindings::*;
