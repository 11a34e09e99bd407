//! The stack's metrics over HTTP, for Prometheus.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

const MAX_SCRAPERS: usize = 32;
const MAX_REQUEST: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for descriptors, when there are none.
const RETRY: Duration = Duration::from_millis(100);

/// Serves on threads of its own, and returns the address that it has bound.
pub fn start(address: &str) -> Result<SocketAddr> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot serve metrics on {address:?}"))?;
    let (bound, totals) = (listener.local_addr()?, PrometheusBuilder::new().install_recorder()?);
    sockets_direct::publish_metrics();
    let named = || thread::Builder::new().name("sdp-metrics".into());
    let totals = Arc::new(totals);
    named().spawn(move || {
        for scraper in listener.incoming() {
            match scraper {
                // Each scraper's thread holds one reference.
                Ok(scraper) if Arc::strong_count(&totals) <= MAX_SCRAPERS => {
                    let totals = totals.clone();
                    let _ = named().spawn(move || answer(scraper, &totals));
                }
                Ok(_) => {}
                Err(_) => thread::sleep(RETRY),
            }
        }
    })?;
    Ok(bound)
}

fn answer(mut scraper: TcpStream, totals: &PrometheusHandle) -> io::Result<()> {
    let (start, mut bytes, mut len) = (Instant::now(), [0; MAX_REQUEST], 0);
    let refusal = loop {
        // A timeout of zero is an error, and so ends a request that drips in.
        scraper.set_read_timeout(Some(TIMEOUT.saturating_sub(start.elapsed())))?;
        let count @ 1.. = scraper.read(&mut bytes[len..])? else { return Ok(()) };
        len += count;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        break match request.parse(&bytes[..len]).map(|status| status.is_complete()) {
            Ok(false) if len < MAX_REQUEST => continue,
            Ok(false) => Some("431 Request Header Fields Too Large"),
            Ok(true) => (request.method != Some("GET")).then_some("501 Not Implemented"),
            Err(_) => Some("400 Bad Request"),
        };
    };
    let body = refusal.map_or_else(|| totals.render(), |status| format!("{status}\n"));
    let response = format!(
        "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n{body}",
        refusal.unwrap_or("200 OK"),
        body.len(),
    );
    scraper.set_write_timeout(Some(TIMEOUT))?;
    scraper.write_all(response.as_bytes())
}
