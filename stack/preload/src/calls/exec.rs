//! Starting other programs, and ending this one.

use std::ffi::{c_char, c_int, c_void};

use libc::{FILE, pid_t};
use rustix::io::{FdFlags, fcntl_getfd};

use super::leave;
use crate::carrier::Exit;
use crate::kernel::borrow;
use crate::upgrade::Reason;
use crate::{epoll, process, real, table, upgrade};

type Text = *const c_char;
type Texts = *const *const c_char;

/// For a call that makes this process another program.
pub fn replace<T>(real: impl FnOnce() -> T) -> T {
    before_spawn();
    upgrade::depart();
    let status = real();
    upgrade::stay();
    status
}

macro_rules! replacing {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            replace(|| real::$name($($argument),*))
        }
    )*};
}

replacing! {
    fn execv(path: Text, arguments: Texts);
    fn execvp(file: Text, arguments: Texts);
    fn execve(path: Text, arguments: Texts, environment: Texts);
    fn execvpe(file: Text, arguments: Texts, environment: Texts);
    fn fexecve(fd: c_int, arguments: Texts, environment: Texts);
    fn execveat(directory: c_int, path: Text, arguments: Texts, environment: Texts, flags: c_int);
}

macro_rules! preceded {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $first:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            $first;
            real::$name($($argument),*)
        }
    )*};
}

preceded! {
    fn posix_spawn(pid: *mut pid_t, path: Text, actions: *const c_void, attributes: *const c_void,
        arguments: Texts, environment: Texts) -> c_int = before_spawn();
    fn posix_spawnp(pid: *mut pid_t, file: Text, actions: *const c_void, attributes: *const c_void,
        arguments: Texts, environment: Texts) -> c_int = before_spawn();
    fn posix_spawn_file_actions_adddup2(actions: *mut c_void, fd: c_int, new: c_int) -> c_int = before_passing(fd);
    fn system(command: Text) -> c_int = before_spawn();
    fn popen(command: Text, mode: Text) -> *mut FILE = before_spawn();
    fn _exit(status: c_int) -> () = upgrade::depart();
    fn _Exit(status: c_int) -> () = upgrade::depart();
    fn vdprintf(fd: c_int, format: Text, list: *mut c_void) -> c_int = before_printing(fd);
    fn __vdprintf_chk(fd: c_int, flag: c_int, format: Text, list: *mut c_void) -> c_int =
        before_printing(fd);
}

/// The call goes ahead even with a native socket, since most are inherited by accident. For the
/// same reason only the first is logged.
fn before_spawn() {
    let is_inherited =
        |fd| fcntl_getfd(borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC));
    upgrade::pin_each(Reason::Inherited, is_inherited);
    if !process::is_silent() && !process::in_vfork_child() {
        epoll::before_spawn(is_inherited);
    }
    table::socket_descriptors().filter(|fd| is_inherited(*fd)).all(|fd| leave(fd, Exit::Program));
}

fn before_passing(fd: c_int) {
    leave(fd, Exit::Program);
    epoll::note_passing(fd);
}

fn before_printing(fd: c_int) {
    leave(fd, Exit::Stdio);
}

/// The list form of `exec` cannot be followed back if it fails, so nothing may have a bypass.
fn before_listed_exec(_: c_int) {
    before_spawn();
    upgrade::hand_over(Reason::ListedExec);
}

/// Rust cannot define a variadic function. These keep every argument register while `$first` sees
/// the first one, and then jump to the C library's function.
macro_rules! variadic {
    ($($name:ident = $first:ident;)*) => {$(
        const _: () = {
            extern "C-unwind" fn prepare(argument: c_int) -> usize {
                $first(argument);
                real::address_of(concat!(stringify!($name), "\0"))
            }

            #[cfg(target_arch = "x86_64")]
            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn $name() {
                std::arch::naked_asm!(
                    ".irp r, rdi, rsi, rdx, rcx, r8, r9, rax; push \\r; .endr",
                    "sub rsp, 128",
                    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups [rsp + 16 * \\n], xmm\\n; .endr",
                    "call {prepare}",
                    "mov r11, rax",
                    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups xmm\\n, [rsp + 16 * \\n]; .endr",
                    "add rsp, 128",
                    ".irp r, rax, r9, r8, rcx, rdx, rsi, rdi; pop \\r; .endr",
                    "jmp r11",
                    prepare = sym prepare,
                )
            }

            #[cfg(target_arch = "aarch64")]
            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            unsafe extern "C" fn $name() {
                std::arch::naked_asm!(
                    "stp x29, x30, [sp, #-208]!",
                    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; str x\\n, [sp, #16 + 8 * \\n]; str q\\n, [sp, #80 + 16 * \\n]; .endr",
                    "bl {prepare}",
                    "mov x16, x0",
                    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; ldr x\\n, [sp, #16 + 8 * \\n]; ldr q\\n, [sp, #80 + 16 * \\n]; .endr",
                    "ldp x29, x30, [sp], #208",
                    "br x16",
                    prepare = sym prepare,
                )
            }
        };
    )*};
}

variadic! {
    execl = before_listed_exec;
    execlp = before_listed_exec;
    execle = before_listed_exec;
    dprintf = before_printing;
    __dprintf_chk = before_printing;
}
