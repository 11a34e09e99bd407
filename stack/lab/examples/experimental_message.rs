//! Exchanges a message of a new type beside the stream, over shared memory.
//!
//! MIDs from 0x40 to 0x7F are left for experiments. Here 0x40 asks how many bytes the peer has
//! read, and 0x41 answers. Run it with `SDP_CAPTURE=FILE`, and `sdp dump FILE` shows both.

use std::io::{self, Read, Write};
use std::thread;

use sockets_direct::{Builder, SdpListener};

const QUESTION: u8 = 0x40;
const ANSWER: u8 = 0x41;
const GREETING: &[u8] = b"hello, world";

fn serve(listener: &SdpListener) -> io::Result<()> {
    let (mut stream, _) = listener.accept()?;
    let mut bytes = [0; GREETING.len()];
    stream.read_exact(&mut bytes)?;
    match stream.recv_experimental()? {
        (QUESTION, _) => stream
            .send_experimental(ANSWER, format!("I have read {} bytes", bytes.len()).as_bytes()),
        (mid, _) => Err(io::Error::other(format!("MID {mid:#x} is no question"))),
    }
}

fn main() -> io::Result<()> {
    let builder = Builder::new().experimental(true);
    let listener = builder.bind("127.0.0.1:0")?;
    let mut stream = builder.connect(listener.local_addr()?)?;
    let server = thread::spawn(move || serve(&listener));

    stream.write_all(GREETING)?;
    stream.send_experimental(QUESTION, &[])?;
    let (mid, payload) = stream.recv_experimental()?;
    println!("MID {mid:#x}: {}", payload.escape_ascii());
    server.join().expect("the server does not panic")
}
