//! Two ends of a move under arbitrary schedules, over models of TCP and of the two SDP streams.

use std::collections::VecDeque;

use sdp_proto::upgrade::{Duty, MAX_RETURNED, Move, Reading, Rescue, Signal, Writing};

use crate::Choices;

const TCP_BUFFER: usize = 24;
const MOST_STEPS: usize = 2000;

fn byte_at(position: usize) -> u8 {
    (position % 251) as u8
}

/// One direction of all three streams.
#[derive(Default)]
struct Channels {
    tcp: VecDeque<u8>,
    tcp_written: u64,
    tcp_ended: bool,
    offset: Option<u64>,
    data: VecDeque<u8>,
    data_ended: bool,
    signals: VecDeque<(Signal, Vec<u8>)>,
    /// The sender's end of the move is gone.
    hung_up: bool,
}

#[derive(Default)]
struct End {
    state: Move,
    is_plain: bool,
    is_gone: bool,
    has_shut: bool,
    written: usize,
    sent_on_sdp_until: usize,
    read: usize,
    read_on_sdp: u64,
    saw_end: bool,
    drained: Vec<u8>,
    returned: VecDeque<u8>,
    is_resending: bool,
    rescue: Option<Rescue>,
    is_independent: bool,
    has_withdrawn: bool,
    /// The signal that goes before the bytes that it has taken back.
    announcement: Option<Signal>,
    duplicates: u32,
}

#[derive(Default)]
struct World {
    ends: [End; 2],
    /// By sender.
    directions: [Channels; 2],
    is_reset: bool,
    switches: u32,
    resends: u32,
    rescues: u32,
    takebacks: u32,
    withdrawals: u32,
}

impl Channels {
    fn send_on_tcp(&mut self, byte: u8) -> bool {
        assert!(!self.tcp_ended, "a write after the FIN");
        let has_room = self.tcp.len() < TCP_BUFFER;
        if has_room {
            self.tcp.push_back(byte);
            self.tcp_written += 1;
        }
        has_room
    }
}

impl World {
    fn write(&mut self, me: usize, may_switch: bool) {
        let peer_has_withdrawn = self.ends[1 - me].has_withdrawn;
        let (end, channels) = (&mut self.ends[me], &mut self.directions[me]);
        if end.has_shut || channels.tcp_ended || self.is_reset {
            return;
        }
        let byte = byte_at(end.written);
        match if end.is_plain { Writing::Tcp } else { end.state.writing() } {
            Writing::Invited if may_switch => {
                channels.offset = Some(channels.tcp_written);
                end.state.switched();
                self.switches += 1;
            }
            Writing::Tcp | Writing::Invited => {
                end.written += usize::from(channels.send_on_tcp(byte))
            }
            Writing::Sdp if peer_has_withdrawn => {}
            Writing::Sdp => {
                assert!(!channels.data_ended);
                channels.data.push_back(byte);
                end.state.wrote(1);
                end.written += 1;
                end.sent_on_sdp_until = end.written;
            }
            Writing::Shut | Writing::Wait => {}
        }
    }

    fn look_for_offset(&mut self, me: usize) {
        let (state, channels) = (&mut self.ends[me].state, &mut self.directions[1 - me]);
        match channels.offset.take_if(|_| state.awaits_offset()) {
            Some(offset) => state.handle_offset(offset).unwrap(),
            None if state.awaits_offset() && channels.data_ended => state.handle_data_end(false),
            None => {}
        }
    }

    fn read(&mut self, me: usize) {
        if !self.ends[me].is_plain {
            self.look_for_offset(me);
        }
        let (end, channels) = (&mut self.ends[me], &mut self.directions[1 - me]);
        let reading = if end.is_plain { Reading::Tcp } else { end.state.reading() };
        let byte = match reading {
            Reading::Tcp | Reading::Watchful | Reading::Prefix(_) => channels.tcp.pop_front(),
            Reading::Sdp if end.state.is_going_back() => {
                end.state.read_drained(1);
                Some(end.drained.remove(0))
            }
            Reading::Sdp => channels.data.pop_front(),
            Reading::Ended | Reading::Wait => None,
        };
        if let Some(byte) = byte {
            assert!(!end.saw_end, "a byte after the end");
            assert_eq!(byte, byte_at(end.read), "at {} by {reading:?}", end.read);
            end.read += 1;
        }
        match (reading, byte) {
            (Reading::Watchful | Reading::Prefix(_), Some(_)) => end.state.read_from_tcp(1),
            (Reading::Sdp, Some(_)) => end.read_on_sdp += 1,
            (Reading::Sdp, None) if channels.data_ended => end.state.handle_data_end(false),
            (Reading::Tcp | Reading::Watchful, None) => {
                end.saw_end |= channels.tcp_ended && !self.is_reset;
            }
            (Reading::Ended, _) => end.saw_end = true,
            _ => {}
        }
    }

    fn take_signal(&mut self, me: usize) {
        let peer_read = self.ends[1 - me].read_on_sdp;
        let (end, channels) = (&mut self.ends[me], &mut self.directions[1 - me]);
        match channels.signals.pop_front() {
            Some((signal, bytes)) => {
                end.state.handle(Signal::parse(signal.to_bytes()).unwrap()).unwrap();
                match signal {
                    Signal::Resent(from) => end.duplicates = end.read_on_sdp as u32 - from,
                    Signal::Return(_) if end.announcement.is_none() => end.returned.extend(bytes),
                    _ => {}
                }
            }
            None if channels.hung_up => end.state.handle_loss(Some(peer_read)),
            None => {}
        }
    }

    fn drain(&mut self, me: usize) {
        self.look_for_offset(me);
        let (end, channels) = (&mut self.ends[me], &mut self.directions[1 - me]);
        match channels.data.pop_front() {
            Some(byte) => {
                end.drained.push(byte);
                end.state.drained(1).unwrap();
            }
            None if channels.data_ended => end.state.handle_data_end(false),
            None => {}
        }
    }

    fn do_duties(&mut self, me: usize) {
        let (end, channels) = (&mut self.ends[me], &mut self.directions[me]);
        while let Some(duty) = end.state.next_duty() {
            match duty {
                Duty::Send(signal @ Signal::Return(_)) => {
                    channels.signals.push_back((signal, end.drained.clone()));
                }
                Duty::Send(signal) => channels.signals.push_back((signal, Vec::new())),
                Duty::EndData => channels.data_ended = true,
                Duty::Resend => {
                    channels.signals.extend(end.announcement.map(|signal| (signal, Vec::new())));
                    end.is_resending = true;
                    self.resends += u32::from(!end.returned.is_empty());
                }
                Duty::EndTcp => channels.tcp_ended = true,
                Duty::Reset => self.is_reset = true,
                Duty::Rescue(rescue) => end.rescue = Some(rescue),
            }
        }
        if end.state.is_over() {
            (end.is_plain, channels.hung_up, channels.data_ended) = (true, true, true);
        }
    }

    fn continue_duties(&mut self, me: usize) {
        let peer_is_gone = self.ends[1 - me].is_gone;
        let end = &mut self.ends[me];
        if end.is_resending {
            match end.returned.front().filter(|_| !peer_is_gone) {
                Some(&byte) if self.directions[me].send_on_tcp(byte) => {
                    end.returned.pop_front();
                }
                Some(_) => {}
                None => {
                    end.is_resending = false;
                    end.state.resent();
                }
            }
        }
        let channels = &mut self.directions[1 - me];
        if end.state.must_skip() {
            if end.duplicates == 0 || self.is_reset {
                end.state.skipped();
                // What a reset has cut is not read.
                channels.tcp.drain(..channels.tcp.len().min(end.duplicates as usize));
            } else if channels.tcp.pop_front().is_some() {
                end.duplicates -= 1;
            }
        }
        if let Some(rescue) = end.rescue.take_if(|_| channels.tcp_ended) {
            channels.tcp =
                rescue.join(channels.tcp.make_contiguous(), &end.drained).unwrap().concat().into();
            self.is_reset |= rescue.resets;
            end.state.rescued();
            self.rescues += 1;
        }
    }

    /// What a driver does when its peer has not answered for a while.
    fn stop_waiting(&mut self, me: usize) {
        if self.ends[me].is_plain
            || !self.ends[me].is_independent
            || !self.ends[1 - me].is_independent
        {
            return;
        }
        while !self.directions[1 - me].signals.is_empty() {
            self.take_signal(me);
        }
        let (from, end) = (self.ends[1 - me].read_on_sdp, &mut self.ends[me]);
        if end.state.awaits_return() {
            let unread = (end.state.sent() - from) as usize;
            end.returned =
                (end.sent_on_sdp_until - unread..end.sent_on_sdp_until).map(byte_at).collect();
            end.announcement = Some(Signal::Resent(from as u32));
            end.state.take_back();
            self.takebacks += u32::from(unread > 0);
            self.do_duties(me);
            self.continue_duties(me);
        }
        while self.ends[me].state.must_drain() && !self.directions[1 - me].data.is_empty() {
            self.drain(me);
        }
        let end = &mut self.ends[me];
        if end.state.is_going_back() && end.state.may_withdraw() {
            end.state.withdraw();
            end.has_withdrawn = true;
            self.withdrawals += 1;
        }
        self.do_duties(me);
    }

    fn shut_down(&mut self, me: usize) {
        let end = &mut self.ends[me];
        end.has_shut = true;
        if end.is_plain { self.directions[me].tcp_ended = true } else { end.state.shut_down() }
    }

    /// The socket is set to reset for as long as returned bytes are waiting.
    fn vanish(&mut self, me: usize, says_bye: bool) {
        let (end, channels) = (&mut self.ends[me], &mut self.directions[me]);
        if says_bye && !end.is_plain {
            channels.signals.push_back((Signal::Bye, Vec::new()));
        }
        self.is_reset |= end.is_resending && !end.returned.is_empty();
        (end.is_gone, channels.hung_up, channels.data_ended, channels.tcp_ended) =
            (true, true, true, true);
    }

    /// Something that the driver, or a reading program, would do sooner or later.
    fn routine_step(&mut self, me: usize, choice: u8) {
        match choice {
            0 => self.read(me),
            _ if self.ends[me].is_plain => {}
            1 => self.take_signal(me),
            2 if self.ends[me].state.must_drain() => self.drain(me),
            3 => self.continue_duties(me),
            _ => {
                let peer_read = self.ends[1 - me].read_on_sdp;
                self.ends[me].state.handle_progress(peer_read);
                self.do_duties(me);
            }
        }
    }
}

/// Plays one connection. Every byte must arrive in order, or the reader must see a reset. Returns
/// how often a direction switched, bytes were sent again, bytes were rescued, bytes were taken back,
/// and an end withdrew.
pub fn play(choices: &mut Choices<'_>) -> [u32; 5] {
    let (mut world, may_vanish) = (World::default(), choices.one_in(2));
    // The others are ends of the released version.
    for end in world.ends.iter_mut().filter(|_| !choices.one_in(4)) {
        (end.state, end.is_independent) = (Move::independent(), true);
    }
    for _ in 0..MOST_STEPS {
        let me = choices.below(2);
        let position = world.ends[me].read as u64;
        match choices.byte() {
            _ if choices.is_spent() => break,
            _ if world.ends[me].is_gone => {}
            255 if may_vanish => world.vanish(me, choices.one_in(2)),
            254 => world.shut_down(me),
            253 => world.ends[me].state.go_back(),
            252 => world.ends[me].state.stop_using_sdp(),
            251 => lie_to(world.ends[me].state, choices),
            245..251 => world.stop_waiting(me),
            229..245 => world.ends[me].state.invite(position),
            choice @ 152..229 => world.write(me, choice % 2 == 0),
            choice => world.routine_step(me, choice % 5),
        }
    }
    world.finish();
    world.judge();
    [world.switches, world.resends, world.rescues, world.takebacks, world.withdrawals]
}

impl World {
    fn finish(&mut self) {
        let remaining: Vec<_> = (0..2).filter(|&me| !self.ends[me].is_gone).collect();
        remaining.iter().for_each(|&me| self.shut_down(me));
        let written = self.ends[0].written + self.ends[1].written;
        // A byte may be drained, sent again and read, and each of those takes a round.
        for choice in (0..5).cycle().take(5 * (3 * written + 40)) {
            remaining.iter().for_each(|&me| self.routine_step(me, choice));
        }
    }

    fn judge(&self) {
        let Self { ends: [a, b], is_reset, .. } = self;
        assert!(!is_reset || a.is_gone || b.is_gone, "a needless reset");
        for (reader, writer) in [(a, b), (b, a)].into_iter().filter(|(reader, _)| !reader.is_gone) {
            assert!(reader.saw_end || *is_reset, "stuck in {:?}", reader.state);
            assert!(!reader.saw_end || reader.read == writer.written, "cut short");
            assert!(reader.is_plain || !reader.state.is_going_back(), "{:?}", reader.state);
        }
    }
}

/// Whatever a peer says to this copy of an end, its duties come to an end, and a breach ends the move.
fn lie_to(mut state: Move, choices: &mut Choices<'_>) {
    let duties = |state: &mut Move| {
        let duties: Vec<_> = std::iter::from_fn(|| state.next_duty()).take(20).collect();
        assert!(duties.len() < 20, "the duties never end: {duties:?}");
    };
    for _ in 0..choices.below(8) {
        let count = choices.pick(&[0, 1, 7, MAX_RETURNED, u32::MAX]);
        let [a, b, c, d] = count.to_le_bytes();
        let outcome = match choices.below(10) as u8 {
            8 => state.handle_offset(count.into()),
            9 => state.drained(count as usize),
            tag => Signal::parse([tag, a, b, c, d]).and_then(|signal| state.handle(signal)),
        };
        if outcome.is_err() {
            state.handle_breach();
            duties(&mut state);
            return assert!(state.is_lost() && state.writing() != Writing::Sdp, "{state:?}");
        }
        duties(&mut state);
    }
}
