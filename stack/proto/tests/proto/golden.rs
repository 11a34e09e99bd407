//! One conversation, byte for byte in both directions.

use sdp_proto::wire::*;
use sdp_proto::{Connection, Event, Offer, Receiver, Role, StandardRule};

fn bytes(text: &str, zeros: usize) -> Vec<u8> {
    let mut bytes = hex::decode(text.replace(' ', "")).unwrap();
    bytes.resize(bytes.len() + zeros, 0);
    bytes
}

pub fn hello() -> Vec<u8> {
    let start = "00000010 0000005c 00000000 00000000 22400001 00008010 00008010 9c400000";
    let addresses = "00000000 00000000 00000000 c0000201 00000000 00000000 00000000 c0000202";
    [bytes(start, 0), bytes(addresses, 28)].concat()
}

pub fn hello_ack() -> Vec<u8> {
    bytes("01000010 000000c4 00000000 00000000 22000001 00008010", 172)
}

/// Sender, bytes, and what they mean.
fn conversation() -> Vec<(Role, Vec<u8>, Header)> {
    use Role::{Acceptor as B, Connector as A};
    let row = |role, text, body, flags, [bufs, mseq, ack, payload_len]: [u32; 4]| {
        let (flags, bufs) = (Flags::from_bits(flags).unwrap(), bufs as u16);
        let (mseq, mseq_ack) = (MSeq(mseq), MSeq(ack));
        (role, bytes(text, 0), Header { flags, bufs, mseq, mseq_ack, body, payload_len })
    };
    let source = Advert { len: 131072, key: 0x1234, address: 0xffc };
    let sink = Advert { len: 65536, key: 0x5678, address: 0x7f00_0000_1000 };
    let pipeline = Body::ModeChange(ModeChange { from_sink: false, mode: Mode::Pipelined });
    let src_avail =
        "fe000010 00000024 00000003 00000001 00020000 00001234 00000000 00000ffc deadbeef";
    let sink_avail =
        "fd000010 00000024 00000003 00000004 00010000 00005678 00007f00 00001000 00000003";
    let (read, written) = (Body::RdmaRdCompl(131068), Body::RdmaWrCompl(32768));
    let resize = Body::ChRcvBuf(65536);
    vec![
        row(A, "ff000010 00000015 00000001 00000000 68656c6c 6f", Body::Data, 0, [16, 1, 0, 5]),
        row(B, "ff000010 00000010 00000001 00000001", Body::Data, 0, [16, 1, 1, 0]),
        row(A, "ff030010 00000013 00000002 00000001 616221", Body::Data, 3, [16, 2, 1, 3]),
        row(A, src_avail, Body::SrcAvail(source), 0, [16, 3, 1, 4]),
        row(B, "0604000f 00000014 00000002 00000003 0001fffc", read, 4, [15, 2, 3, 0]),
        row(A, "07000010 00000014 00000004 00000002 20000000", pipeline, 0, [16, 4, 2, 0]),
        row(B, sink_avail, Body::SinkAvail(sink, 3), 0, [16, 3, 4, 0]),
        row(A, "05000010 00000014 00000005 00000003 00008000", written, 0, [16, 5, 3, 0]),
        row(A, "0b000010 00000014 00000006 00000003 00010000", resize, 0, [16, 6, 3, 0]),
        row(A, "02000010 00000010 00000007 00000003", Body::DisConn, 0, [16, 7, 3, 0]),
    ]
}

#[test]
fn the_handshake_parses_and_emits() {
    let mut offer = Offer::new(16, 32784);
    offer.max_adverts = 1;
    let short = offer.hello("192.0.2.1:40000".parse().unwrap());
    let (connector, listener) = ([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
    let whole = Hello { endpoints: Some(Endpoints { connector, listener }), ..short };
    assert_eq!(whole.to_bytes()[..], hello());
    assert_eq!(Hello::parse(&hello()), Ok(whole));
    assert_eq!(Hello::parse(&hello()[..Hello::SHORT_LEN]), Ok(short));
    assert_eq!(offer.hello_ack().to_bytes()[..], hello_ack());
    assert_eq!(Offer::from_hello(&hello()), Ok(offer));
    assert_eq!(Offer::from_hello_ack(&hello_ack()), Ok(offer));
}

#[test]
fn an_ipv6_hello_keeps_its_addresses() {
    let (connector, listener) = ("2001:db8::1".parse().unwrap(), "2001:db8::2".parse().unwrap());
    let short = Offer::new(3, 64).hello("[2001:db8::1]:7".parse().unwrap());
    let whole = Hello { endpoints: Some(Endpoints { connector, listener }), ..short };
    assert_eq!(whole.to_bytes()[17], 0x60);
    assert_eq!(Hello::parse(&whole.to_bytes()), Ok(whole));
}

#[test]
fn each_message_parses_and_emits() {
    for (_, bytes, header) in conversation() {
        assert_eq!(Header::parse(&bytes, bytes.len()), Ok(header));
        let headers = &bytes[..bytes.len() - header.payload_len as usize];
        assert_eq!(header.emit(&mut [0xAA; MAX_HEADER_LEN]), headers);
    }
}

#[test]
fn messages_outside_the_conversation_have_their_mids_and_lengths() {
    let mode = |from_sink, mode| Body::ModeChange(ModeChange { from_sink, mode });
    for (body, mid, extended) in [
        (Body::AbortConn, 0x03, ""),
        (Body::SendSm, 0x04, ""),
        (mode(false, Mode::Buffered), 0x07, "00000000"),
        (mode(false, Mode::Combined), 0x07, "10000000"),
        (mode(true, Mode::Combined), 0x07, "90000000"),
        (Body::SrcAvailCancel, 0x08, ""),
        (Body::SinkAvailCancel, 0x09, ""),
        (Body::SinkCancelAck, 0x0A, ""),
        (Body::ChRcvBufAck(0x8010), 0x0C, "00008010"),
        (Body::SuspComm(0x11389), 0x0D, "00000000 00011389"),
        (Body::SuspCommAck, 0x0E, ""),
        (Body::Experimental(Mid(0x40)), 0x40, ""),
    ] {
        let len = 16 + bytes(extended, 0).len();
        let wire = bytes(&format!("{mid:02x}000003 {len:08x} 00000009 00000008 {extended}"), 0);
        let (flags, mseq, mseq_ack) = (Flags::empty(), MSeq(9), MSeq(8));
        let header = Header { flags, bufs: 3, mseq, mseq_ack, body, payload_len: 0 };
        assert_eq!(header.emit(&mut [0xAA; MAX_HEADER_LEN]), wire);
        assert_eq!(Header::parse(&wire, len), Ok(header));
    }
}

#[test]
fn the_state_machine_holds_the_same_conversation() {
    let offer = Offer::new(16, 32784);
    let mut a = Connection::new(Role::Connector, offer, offer);
    let mut b = Connection::new(Role::Acceptor, offer, offer);
    let mut events = Vec::new();
    for (role, _, header) in conversation() {
        let (from, to) = if role == Role::Connector { (&mut a, &mut b) } else { (&mut b, &mut a) };
        match header.body {
            Body::RdmaRdCompl(len) => {
                assert_eq!(from.sink.source_offer().unwrap().address, 0x1000);
                from.sink.begin_read(len);
                from.sink.finish_read(len);
            }
            Body::ModeChange(change) => assert!(from.source.change_mode(change.mode)),
            Body::SinkAvail(advert, _) => assert_eq!(from.sink_avail(advert), header.body),
            Body::RdmaWrCompl(len) => from.source.wrote(len),
            Body::ChRcvBuf(size) => from.source.request_size(size),
            Body::DisConn => from.source.finish(),
            _ => {}
        }
        let receiver = Receiver { posted: header.bufs.into(), capacity: 16 };
        let is_control = !header.body.mid().allows_payload();
        assert_eq!(from.poll_control(receiver), is_control.then_some(header.body));
        let Header { body, payload_len, flags, .. } = header;
        assert_eq!(from.prepare(body, payload_len, flags, receiver, &StandardRule), header);
        from.handle_sent(&header);
        events.push(to.handle_received(&header).unwrap().event);
    }
    events.retain(|&event| event != Event::None);
    let expected = [
        Event::Read { len: 131068, finished: true },
        Event::SinkOffered { voided: 0 },
        Event::Written(32768),
        Event::ResizeAsked(65536),
        Event::Ended,
    ];
    assert_eq!(events, expected);
}

#[test]
fn credits_are_counted_across_the_wrap() {
    let offer = Offer::new(16, 64);
    let receiver = Receiver { posted: 16, capacity: 16 };
    let mut end = Connection::new(Role::Connector, offer, offer);
    end.renumber(0xFFFF_FFFD, 0xFFFF_FFFF);
    for _ in 0..5 {
        end.handle_sent(&end.prepare(Body::Data, 1, Flags::empty(), receiver, &StandardRule));
    }
    assert_eq!(end.credits().sent(), MSeq(2));
    let update = bytes("ff000010 00000010 00000000 fffffffe", 0);
    end.handle_received(&Header::parse(&update, 16).unwrap()).unwrap();
    assert_eq!(end.credits().own(), 12);
}
