//! Released names that have been replaced. Each forwards to its replacement.

use super::Engine;

impl Engine {
    /// The old name of [`spill_receive_buffers`](Self::spill_receive_buffers).
    #[deprecated = "use `spill_receive_buffers`"]
    pub fn relieve_peer(&mut self) {
        self.spill_receive_buffers();
    }
}
