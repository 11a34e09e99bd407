//! One adapter's receive queue.

use std::collections::VecDeque;

use crate::{Arrival, Fault, HEAD_LEN, Head, QueueConfig};

pub(super) struct Message {
    pub bytes: Vec<u8>,
    pub is_control: bool,
}

pub(super) struct Receives {
    /// The size of each buffer that `poll` has not given out, oldest first.
    buffers: VecDeque<u32>,
    /// How many of the newest of those the adapter has not been told of.
    held: usize,
    size: u32,
    pub max_count: u32,
    arrived: VecDeque<Message>,
    kept: VecDeque<Message>,
    oldest_is_open: bool,
    may_discard: bool,
}

impl Receives {
    pub fn new(config: &QueueConfig) -> Self {
        Self {
            buffers: vec![config.receive_size; config.receive_count as usize].into(),
            held: 0,
            size: config.receive_size,
            max_count: config.max_receive_count.max(config.receive_count),
            arrived: VecDeque::new(),
            kept: VecDeque::new(),
            oldest_is_open: false,
            may_discard: false,
        }
    }

    pub fn deliver(&mut self, message: Message) -> Result<(), Fault> {
        if self.arrived.len() + self.held >= self.buffers.len() {
            return Err(Fault::ReceiverNotReady);
        }
        if message.bytes.len() > self.buffers[self.arrived.len()] as usize {
            return Err(Fault::MessageTooLong);
        }
        self.arrived.push_back(message);
        Ok(())
    }

    pub fn poll(&mut self, head: &mut Head) -> Option<Arrival> {
        let message = self.arrived.pop_front()?;
        self.buffers.pop_front();
        let arrival = Arrival { len: message.bytes.len(), brief: message.is_control };
        // Nobody may count on zeros behind a short message.
        head.fill(0xA5);
        let len = arrival.len.min(HEAD_LEN);
        head[..len].copy_from_slice(&message.bytes[..len]);
        self.oldest_is_open |= self.kept.is_empty();
        self.may_discard = true;
        self.kept.push_back(message);
        Some(arrival)
    }

    pub fn peek(&self) -> Option<&Message> {
        assert!(self.kept.is_empty(), "sim: a look at the next message while one is kept");
        self.arrived.front()
    }

    pub fn discard_newest(&mut self) -> Vec<u8> {
        assert!(std::mem::take(&mut self.may_discard), "sim: no message has just been given");
        self.repost();
        self.kept.pop_back().expect("sim: the newest message was released already").bytes
    }

    pub fn open_oldest(&mut self) -> usize {
        self.oldest_is_open = true;
        self.oldest().len()
    }

    pub fn oldest(&self) -> &[u8] {
        let message = self.kept.front().expect("sim: no message is kept");
        assert!(!message.is_control, "sim: a control message was kept");
        assert!(self.oldest_is_open, "sim: the oldest message was not opened");
        &message.bytes
    }

    pub fn release_oldest(&mut self) -> Vec<u8> {
        self.oldest();
        self.oldest_is_open = false;
        self.repost();
        self.kept.pop_front().map(|message| message.bytes).unwrap_or_default()
    }

    fn repost(&mut self) {
        self.buffers.push_back(self.size);
        self.held += 1;
    }

    pub fn flush(&mut self) {
        self.held = 0;
    }

    pub fn grow(&mut self, count: u32, size: u32) {
        self.size = self.size.max(size);
        for _ in self.buffers.len() + self.kept.len()..count as usize {
            self.repost();
        }
    }

    pub fn posted(&self) -> u32 {
        self.buffers.len() as u32
    }

    /// Sizes only grow, so the oldest buffer is the smallest.
    pub fn smallest_size(&self) -> u32 {
        self.buffers.front().copied().unwrap_or(self.size)
    }
}
