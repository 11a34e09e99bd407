//! `cargo install` installs only programs, so `sdp` carries `libsdp_preload.so` inside it.
//!
//! Cargo builds that file for every dependent of `sdp-preload`, beside the rlib, but stable Cargo
//! tells only the compiler where. A procedural macro runs in the compiler, and can look.

use std::path::Path;

use proc_macro::{Literal, TokenStream};

/// The bytes of `libsdp_preload.so`. There are none under `cargo check`, which does not build it.
#[proc_macro]
pub fn preload_library(_: TokenStream) -> TokenStream {
    let library = std::env::args_os().find_map(|argument| {
        let rlib = argument.to_str()?.strip_prefix("sdp_preload=")?.strip_suffix(".rlib")?;
        std::path::absolute(Path::new(&format!("{rlib}.so"))).ok()
    });
    let code = match library {
        Some(path) => format!("include_bytes!({})", Literal::string(&path.to_string_lossy())),
        None => "&[]".into(),
    };
    code.parse().expect("both are expressions")
}
