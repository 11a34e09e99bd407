//! An echo server on `mio`: one thread, and any number of SDP connections.
//!
//! ```text
//! cargo run -p sockets-direct --example mio_echo 127.0.0.1:7000
//! echo hello | sdp cat 127.0.0.1 7000
//! ```

use std::collections::HashMap;
use std::env;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::io::{self, Read, Write};

use mio::{Events, Interest, Poll, Token};
use sockets_direct::{SdpListener, SdpStream};

const LISTENER: Token = Token(0);

struct Client {
    stream: SdpStream,
    /// Read, and not yet written back.
    owed: Vec<u8>,
}

impl Client {
    /// Echoes until the stream ends, or gives `WouldBlock`.
    fn echo(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        loop {
            while !self.owed.is_empty() {
                let written = self.stream.write(&self.owed)?;
                self.owed.drain(..written);
            }
            match self.stream.read(buffer)? {
                0 => return Ok(()),
                len => self.owed.extend_from_slice(&buffer[..len]),
            }
        }
    }
}

/// Serves until the listener is shut down.
pub fn serve(mut listener: SdpListener) -> io::Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    let (mut clients, mut last_token) = (HashMap::<Token, Client>::new(), LISTENER);
    let mut buffer = vec![0; 64 << 10];
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == Interrupted => continue,
            outcome => outcome?,
        }
        for token in events.iter().map(|event| event.token()) {
            if token == LISTENER {
                while let Some(mut stream) = accept(&listener)? {
                    last_token.0 += 1;
                    let both = Interest::READABLE | Interest::WRITABLE;
                    match poll.registry().register(&mut stream, last_token, both) {
                        Ok(()) => drop(clients.insert(last_token, Client { stream, owed: vec![] })),
                        Err(error) => eprintln!("cannot serve {stream:?}: {error}"),
                    }
                }
            } else if let Some(client) = clients.get_mut(&token)
                && !client.echo(&mut buffer).is_err_and(|error| error.kind() == WouldBlock)
            {
                poll.registry().deregister(&mut client.stream)?;
                clients.remove(&token);
            }
        }
    }
}

fn accept(listener: &SdpListener) -> io::Result<Option<SdpStream>> {
    match listener.accept() {
        Ok((stream, _)) => Ok(Some(stream)),
        Err(error) if error.kind() == WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

fn main() -> io::Result<()> {
    let listener = SdpListener::bind(env::args().nth(1).unwrap_or("127.0.0.1:7000".into()))?;
    println!("listening on {}", listener.local_addr()?);
    serve(listener)
}
