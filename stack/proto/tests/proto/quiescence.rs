//! Every schedule of two ends with few buffers: the credit rule goes quiet, and strands nothing.

use std::collections::{HashMap, VecDeque};

use sdp_proto::wire::{Body, Flags, Header};
use sdp_proto::{Connection, CreditPolicy, KernelRule, Offer, Receiver, Role, StandardRule};

#[derive(Clone, PartialEq, Eq, Hash)]
struct End {
    connection: Connection,
    capacity: u32,
    unread: u32,
    /// Messages that the application has written, and that wait for credits.
    waiting: u32,
    unwritten: u32,
    inbox: VecDeque<Header>,
}

type Pair = [End; 2];

fn transmit(pair: &mut Pair, side: usize, policy: &dyn CreditPolicy) {
    loop {
        let End { connection, capacity, unread, waiting, .. } = &mut pair[side];
        let receiver = Receiver { posted: *capacity - *unread, capacity: *capacity };
        let (body, len) = if let Some(body) = connection.poll_control(receiver) {
            (body, 0)
        } else if *waiting > 0 && connection.data_room() > 0 {
            *waiting -= 1;
            (Body::Data, 1)
        } else if connection.update_due(receiver, *waiting > 0, policy) {
            (Body::Data, 0)
        } else {
            return;
        };
        let header = connection.prepare(body, len, Flags::empty(), receiver, policy);
        connection.handle_sent(&header);
        pair[1 - side].inbox.push_back(header);
    }
}

/// Takes out the absolute message numbers, so that an endless exchange is a cycle.
fn fold(pair: &mut Pair) {
    let by = [0, 1].map(|side| pair[side].connection.credits().sent().0.wrapping_neg());
    for (side, end) in pair.iter_mut().enumerate() {
        end.connection.renumber(by[side], by[1 - side]);
        for header in &mut end.inbox {
            header.mseq.0 = header.mseq.0.wrapping_add(by[1 - side]);
            header.mseq_ack.0 = header.mseq_ack.0.wrapping_add(by[side]);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Deliver,
    Write,
    Read,
    Finish,
}

fn after(pair: &Pair, side: usize, step: Step, policy: &dyn CreditPolicy) -> Option<Pair> {
    let mut pair = pair.clone();
    let end = &mut pair[side];
    match step {
        Step::Deliver => {
            let header = end.inbox.pop_front()?;
            end.connection.handle_received(&header).unwrap();
            end.unread += header.payload_len;
        }
        Step::Write => {
            end.unwritten = end.unwritten.checked_sub(1)?;
            end.waiting += 1;
        }
        Step::Read => end.unread = end.unread.checked_sub(1)?,
        Step::Finish if end.waiting > 0 || end.connection.source.is_finished() => return None,
        Step::Finish => {
            end.unwritten = 0;
            end.connection.source.finish();
        }
    }
    transmit(&mut pair, side, policy);
    fold(&mut pair);
    Some(pair)
}

/// Walks the deliveries from `pair`, and fails on a cycle or on a rest that strands something.
fn settle(
    pair: Pair,
    policy: &dyn CreditPolicy,
    finished: &mut HashMap<Pair, bool>,
    to_visit: &mut Vec<Pair>,
    depth: u32,
) -> Result<(), &'static str> {
    match finished.get(&pair) {
        Some(true) => return Ok(()),
        Some(false) => return Err("endless"),
        None if depth > 100 => return Err("endless"),
        None => finished.insert(pair.clone(), false),
    };
    let at_rest = pair.iter().all(|end| end.inbox.is_empty());
    for side in [0, 1] {
        let starved = pair[side].waiting > 0 && pair[1 - side].unread == 0;
        if at_rest && (starved || pair[side].connection.owes_control()) {
            return Err("stranded");
        }
        if let Some(next) = after(&pair, side, Step::Deliver, policy) {
            settle(next, policy, finished, to_visit, depth + 1)?;
        }
        let calls = [Step::Write, Step::Read, Step::Finish].into_iter();
        to_visit.extend(calls.filter_map(|step| after(&pair, side, step, policy)));
    }
    finished.insert(pair, true);
    Ok(())
}

fn explore(capacities: [u16; 2], policy: &dyn CreditPolicy) -> Result<(), &'static str> {
    let offers = capacities.map(|count| Offer::new(count, 64));
    let end = |side: usize, role| End {
        connection: Connection::new(role, offers[side], offers[1 - side]),
        capacity: capacities[side].into(),
        unread: 0,
        waiting: 0,
        unwritten: u32::from(capacities[1 - side]) - 1,
        inbox: VecDeque::new(),
    };
    let mut to_visit = vec![[end(0, Role::Connector), end(1, Role::Acceptor)]];
    let mut finished = HashMap::new();
    while let Some(pair) = to_visit.pop() {
        settle(pair, policy, &mut finished, &mut to_visit, 0)?;
    }
    Ok(())
}

#[test]
fn the_standard_rule_goes_quiet_and_strands_nothing() {
    for capacities in [[3, 3], [3, 4], [4, 3]] {
        assert_eq!(explore(capacities, &StandardRule), Ok(()), "{capacities:?}");
    }
}

#[test]
fn the_kernel_rule_never_goes_quiet_at_three_buffers() {
    assert_eq!(explore([3, 3], &KernelRule), Err("endless"));
}
