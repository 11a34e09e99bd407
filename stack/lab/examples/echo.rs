//! An endpoint for the conformance scripts and for `sdp fuzz`: it echoes each connection's stream.
//!
//! `cargo run --example echo PORT [ADDRESS]`

use std::error::Error;
use std::io::{Read, Write};
use std::{env, io, thread};

use sockets_direct::{SdpListener, SdpStream};

fn echo(mut stream: SdpStream) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 20];
    while let len @ 1.. = stream.read(&mut buffer)? {
        stream.write_all(&buffer[..len])?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let port: u16 = env::args().nth(1).ok_or("usage: echo PORT [ADDRESS]")?.parse()?;
    let listener = SdpListener::bind((env::args().nth(2).as_deref().unwrap_or("127.0.0.1"), port))?;
    println!("listening on {}", listener.local_addr()?);
    for stream in listener.incoming() {
        thread::spawn(|| stream.and_then(echo).inspect_err(|error| eprintln!("{error}")));
    }
    Ok(())
}
