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
pub struct Bell(Mutex<bool>, Condvar);

impl Bell {
    pub fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    pub fn await_and_drain(&self) {
        let mut has_rung = self.0.lock().unwrap();
        while !*has_rung {
            has_rung = self.1.wait(has_rung).unwrap();
        }
        *has_rung = false;
    }
}
