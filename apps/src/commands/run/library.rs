//! Where `libsdp_preload.so` is: the dynamic linker needs it as a file.

use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{env, fs, io, process};

use anyhow::{Context, Result, ensure};

use crate::program::usage;

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The file that `SDP_LIBRARY` names, or else a copy of `embedded` in the user's cache.
pub fn path(embedded: &[u8]) -> Result<PathBuf> {
    let path = match variable("SDP_LIBRARY") {
        Some(path) if path.is_file() => path,
        Some(path) => return Err(usage(format!("SDP_LIBRARY: {} is not a file", path.display()))),
        None => cached(embedded)?,
    };
    let path = path::absolute(path)?;
    ensure!(
        !path.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)),
        "LD_PRELOAD cannot name {}, which has a space or a colon: set XDG_CACHE_HOME or SDP_LIBRARY",
        path.display()
    );
    Ok(path)
}

fn cached(embedded: &[u8]) -> Result<PathBuf> {
    ensure!(!embedded.is_empty(), "this program was built without the library: set SDP_LIBRARY");
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let build = format!("sdp/{}-{}", env!("CARGO_PKG_VERSION"), embedded.len());
    let folder = cache.context("there is no home directory: set XDG_CACHE_HOME")?.join(build);
    let path = folder.join("libsdp_preload.so");
    if !fs::read(&path).is_ok_and(|bytes| bytes == embedded) {
        install(&folder, &path, embedded).with_context(|| {
            format!("cannot write {} (XDG_CACHE_HOME names another place)", path.display())
        })?;
    }
    Ok(path)
}

/// Running programs have the old file mapped, so it is replaced and never rewritten.
fn install(folder: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = folder.join(format!("draft-{}", process::id()));
    fs::create_dir_all(folder)?;
    fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}
