//! hyper serves HTTP/1.1 over SDP. It echoes the body of a POST, and greets anything else.
//!
//! ```text
//! cargo run -p sockets-direct --features tokio --example hyper_server 127.0.0.1:8080
//! printf 'GET / HTTP/1.0\r\n\r\n' | sdp cat 127.0.0.1 8080
//! ```

use std::convert::Infallible;
use std::{env, io};

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use sockets_direct::tokio::SdpListener;

type Body = Either<Incoming, Full<Bytes>>;

async fn answer(request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    Ok(Response::new(match *request.method() {
        Method::POST => Either::Left(request.into_body()),
        _ => Either::Right("Hello over SDP\n".into()),
    }))
}

/// Serves until the listener is shut down.
pub async fn serve(listener: SdpListener) -> io::Result<()> {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).half_close(true);
    loop {
        let (stream, peer) = listener.accept().await?;
        let connection = http.serve_connection(TokioIo::new(stream), service_fn(answer));
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}

fn main() -> io::Result<()> {
    let address = env::args().nth(1).unwrap_or("127.0.0.1:8080".into());
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = SdpListener::bind(address).await?;
        println!("listening on {}", listener.local_addr()?);
        serve(listener).await
    })
}
