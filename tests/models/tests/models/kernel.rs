use loom::sync::atomic::{AtomicU32, Ordering};
use loom::sync::{Condvar, Mutex};

#[derive(Default)]
pub struct Futex(Mutex<()>, Condvar);

impl Futex {
    pub fn wait(&self, word: &AtomicU32, expected: u32) {
        let queue = self.0.lock().unwrap();
        if word.load(Ordering::Relaxed) == expected {
            drop(self.1.wait(queue).unwrap());
        }
    }

    pub fn wake_all(&self) {
        let _queue = self.0.lock().unwrap();
        self.1.notify_all();
    }
}

/// A socket or an eventfd: it stays readable until it is drained.
#[derive(Default)]
pub struct EventFd(Mutex<bool>, Condvar);

impl EventFd {
    pub fn notify(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    pub fn await_and_drain(&self) {
        let mut is_readable = self.0.lock().unwrap();
        while !*is_readable {
            is_readable = self.1.wait(is_readable).unwrap();
        }
        *is_readable = false;
    }
}
