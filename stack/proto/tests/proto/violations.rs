//! Each way in which a well-formed message can break the protocol, and the reason that is given.

use sdp_proto::wire::{Advert, Body, HelloAck, MSeq, Mode, ModeChange};
use sdp_proto::{MAX_ADVERT_LEN, Offer};

use crate::talk::{SINK, SOURCE, Talk, advert};

fn change(from_sink: bool, mode: Mode) -> Body {
    Body::ModeChange(ModeChange { from_sink, mode })
}

/// Forges each message in turn. Only the last must be refused, and with this reason.
#[track_caller]
fn refuses(mut talk: Talk, from: usize, messages: &[(Body, u32)], reason: &str) {
    let ((last, len), earlier) = messages.split_last().unwrap();
    for &(body, len) in earlier {
        talk.forge(from, body, len).unwrap();
    }
    let text = talk.forge(from, *last, *len).unwrap_err().to_string();
    assert!(text.contains(reason), "{text}");
}

fn combined() -> Talk {
    Talk::new(Mode::Combined)
}

fn pipelined() -> Talk {
    Talk::new(Mode::Pipelined)
}

fn with_src_avails(count: usize) -> Talk {
    let mut talk = pipelined();
    (0..count).for_each(|_| talk.send(SOURCE, Body::SrcAvail(advert(100)), 0));
    talk.deliver(SOURCE);
    talk
}

fn with_sink_avail() -> Talk {
    let mut talk = pipelined();
    talk.send_sink_avail(100);
    talk.deliver(SINK);
    talk
}

#[test]
fn numbers_must_follow_on() {
    let mut talk = combined();
    talk.send(SINK, Body::Data, 0);
    talk.deliver(SINK);
    talk.forge(SOURCE, Body::Data, 0).unwrap();
    let right = sdp_proto::wire::Header { mseq: MSeq(2), ..talk.header(SOURCE, Body::Data, 0) };
    for (mseq, ack, reason) in [
        (1, 1, "MSeq is 1, where 2 must come"),
        (3, 1, "MSeq is 3, where 2 must come"),
        (2, 0, "MSeqAck is 0, but it was 1 before"),
        (2, 2, "the latest message sent is 1"),
    ] {
        let header = sdp_proto::wire::Header { mseq: MSeq(mseq), mseq_ack: MSeq(ack), ..right };
        let text = talk.ends[SINK].handle_received(&header).unwrap_err().to_string();
        assert!(text.contains(reason), "{text}");
    }
    talk.ends[SINK].handle_received(&right).unwrap();
}

#[test]
fn payload_needs_three_credits_and_anything_needs_one() {
    refuses(combined(), SOURCE, &[(Body::Data, 1); 15], "sent with 2 credits, but needs 3");
    refuses(combined(), SOURCE, &[(Body::Data, 0); 17], "sent with 0 credits, but needs 1");
}

#[test]
fn socket_duplication_is_refused_by_name() {
    refuses(combined(), SOURCE, &[(Body::SuspComm(1), 0)], "SuspComm asks for socket duplication");
    refuses(combined(), SOURCE, &[(Body::SuspCommAck, 0)], "SuspCommAck asks for");
}

#[test]
fn nothing_from_a_source_follows_its_dis_conn() {
    for message in [(Body::Data, 1), (Body::DisConn, 0), (Body::SrcAvailCancel, 0)] {
        refuses(combined(), SOURCE, &[(Body::DisConn, 0), message], "after DisConn");
    }
}

#[test]
fn nothing_overtakes_an_open_src_avail() {
    let open = (Body::SrcAvail(advert(100)), 1);
    for message in [(Body::Data, 1), open, (Body::DisConn, 0), (change(false, Mode::Buffered), 0)] {
        refuses(combined(), SOURCE, &[open, message], "while a SrcAvail is open");
    }
}

#[test]
fn a_src_avail_must_suit_the_mode_and_be_possible() {
    let of = |len, inline| [(Body::SrcAvail(advert(len)), inline)];
    refuses(Talk::new(Mode::Buffered), SOURCE, &of(100, 1), "not allowed in Buffered mode");
    refuses(combined(), SOURCE, &of(100, 0), "inline byte count is 0");
    refuses(pipelined(), SOURCE, &of(100, 1), "inline byte count is 1");
    refuses(combined(), SOURCE, &of(5, 5), "length is 5, but it must be from 6");
    refuses(pipelined(), SOURCE, &of(MAX_ADVERT_LEN + 1, 0), "length is 2147483649");
    let wraps = Body::SrcAvail(Advert { address: u64::MAX - 99, ..advert(100) });
    refuses(pipelined(), SOURCE, &[(wraps, 0)], "SrcAvail's address");
    refuses(with_src_avails(2), SOURCE, &of(100, 0), "beyond MaxAdverts");
    let during_cancel = [(Body::SrcAvailCancel, 0), of(100, 0)[0]];
    refuses(with_src_avails(1), SOURCE, &during_cancel, "during a cancel");
}

#[test]
fn a_report_of_a_read_must_fit_an_open_src_avail() {
    let report = |len| (Body::RdmaRdCompl(len), 0);
    refuses(combined(), SINK, &[report(1)], "with no SrcAvail open");
    refuses(with_src_avails(1), SINK, &[report(60), report(41)], "count is 41");
    refuses(with_src_avails(2), SINK, &[(Body::SendSm, 0), report(1)], "after a SendSm");
    let mut unseen = pipelined();
    unseen.send(SOURCE, Body::SrcAvail(advert(100)), 0);
    refuses(unseen, SINK, &[report(1)], "with no SrcAvail open");
}

#[test]
fn a_sink_avail_must_suit_the_mode_and_be_possible() {
    let of = |advert, non_discards| (Body::SinkAvail(advert, non_discards), 0);
    let good = of(advert(100), 0);
    refuses(combined(), SINK, &[good], "not allowed in Combined mode");
    refuses(pipelined(), SINK, &[of(advert(0), 0)], "length is 0");
    refuses(pipelined(), SINK, &[of(Advert { address: u64::MAX, ..advert(1) }, 0)], "address");
    refuses(pipelined(), SINK, &[of(advert(100), 1)], "the lag of NonDiscards");
    refuses(pipelined(), SINK, &[good; 3], "beyond MaxAdverts");
    refuses(pipelined(), SINK, &[good, (Body::SinkAvailCancel, 0), good], "during a cancel");
}

#[test]
fn what_retires_a_sink_avail_must_fit_it() {
    refuses(pipelined(), SOURCE, &[(Body::RdmaWrCompl(1), 0)], "with no SinkAvail open");
    refuses(with_sink_avail(), SOURCE, &[(Body::RdmaWrCompl(101), 0)], "count is 101");
    refuses(with_sink_avail(), SOURCE, &[(Body::Data, 101)], "length is 101");
    refuses(with_sink_avail(), SOURCE, &[(Body::SinkCancelAck, 0)], "outside a cancel");
}

#[test]
fn modes_change_only_by_the_four_transitions() {
    let (buffered, combined, pipelined) = (Mode::Buffered, Mode::Combined, Mode::Pipelined);
    for (from, to) in [(combined, combined), (pipelined, buffered), (buffered, combined)] {
        refuses(Talk::new(from), SOURCE, &[(change(false, to), 0)], "ModeChange is not allowed in");
    }
    refuses(Talk::new(pipelined), SINK, &[(change(true, combined), 0)], "in Pipelined mode");
}

#[test]
fn resizing_is_one_request_and_one_sane_answer() {
    refuses(combined(), SOURCE, &[(Body::ChRcvBuf(8192), 0); 2], "while another is unanswered");
    refuses(combined(), SINK, &[(Body::ChRcvBufAck(8192), 0)], "without a ChRcvBuf");
    for size in [20, (16 << 20) + 1] {
        let mut talk = combined();
        talk.ends[SOURCE].source.request_size(8192);
        talk.send_due(SOURCE);
        refuses(talk, SINK, &[(Body::ChRcvBufAck(size), 0)], "ChRcvBufAck's size");
    }
}

#[test]
fn an_offer_that_cannot_work_is_refused() {
    let good = Offer::new(3, 37).hello_ack();
    Offer::from_hello_ack(&good.to_bytes()).unwrap();
    for (bad, reason) in [
        (HelloAck { version: 0x11, ..good }, "the major version is 1"),
        (HelloAck { bufs: 2, ..good }, "Bufs is 2"),
        (HelloAck { receive_size: 36, ..good }, "ActRcvSz is 36"),
        (HelloAck { receive_size: u32::MAX, ..good }, "ActRcvSz is 4294967295"),
        (HelloAck { max_adverts: 0, ..good }, "MaxAdverts is 0"),
    ] {
        let text = Offer::from_hello_ack(&bad.to_bytes()).unwrap_err().to_string();
        assert!(text.contains(reason), "{text}");
    }
    let text = Offer::from_hello(&good.to_bytes()).unwrap_err().to_string();
    assert!(text.contains("HelloAck"), "{text}");
}
