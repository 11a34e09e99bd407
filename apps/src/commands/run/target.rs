//! Programs that no library can be preloaded into.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use elf::endian::AnyEndian;
use elf::file::Class;
use elf::{ElfStream, abi};
use rustix::fs::{Access, Mode, access, getxattr};

fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

/// Why the dynamic linker may not load the library into `program`.
pub fn obstacle(program: &OsStr) -> Option<&'static str> {
    let path = locate(program)?;
    let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
    if Mode::from_raw_mode(metadata.mode()).intersects(Mode::SUID | Mode::SGID) {
        return Some("is set-uid or set-gid");
    }
    if getxattr(&path, "security.capability", &mut [0_u8; 64]).is_ok() {
        return Some("has file capabilities");
    }
    let elf = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    if !elf.segments().iter().any(|segment| segment.p_type == abi::PT_INTERP) {
        return Some("is statically linked");
    }
    (elf.ehdr.class == Class::ELF32).then_some("is a 32-bit program")
}
