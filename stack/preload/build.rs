//! Options for linking `libsdp_preload.so`.

fn main() {
    // The library's own calls of the functions that it exports must not go to a program's namesakes.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
    // With this name, a preloaded copy stands in for a linked one, so that no process has two.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsdp_preload.so");
    // Its threads and exit handlers outlast a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
