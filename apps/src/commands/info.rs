//! `sdp info`: which fabrics work on this host, and what to do about the others.

use std::net::Ipv4Addr;

use anyhow::Result;
use sdp_fabric::verbs::{self, PortInfo};
use sockets_direct::{Builder, Transport};

use crate::program::{printable, say};
use crate::settings::Settings;

/// What Linux grants an ordinary user, and what the stack's defaults are sized for.
const USUAL_LOCKED_MEMORY: u64 = 8 << 20;

pub fn run() -> Result<()> {
    Settings::default().or_environment()?;
    say(match try_shm() {
        Ok(()) => "shm: usable, between processes on this host".into(),
        Err(error) => format!(
            "shm: unusable: {error}\n  It needs abstract Unix sockets and memfd_create; \
             allow them in the sandbox that this runs in."
        ),
    })?;
    match verbs::devices() {
        Err(error) => say(format_args!("verbs: unusable: {error}"))?,
        Ok(devices) => {
            let mut ports = devices.iter().flat_map(|device| &device.ports);
            let usable = ports.any(|port| remedy(port).is_none());
            say(if usable { "verbs: usable" } else { "verbs: unusable: no port is ready" })?;
            for device in &devices {
                for port in &device.ports {
                    say(format_args!("  {} {}", printable(&device.name), describe(port)))?;
                }
            }
        }
    }
    let limit = verbs::locked_memory_limit();
    say(match limit {
        None => "locked memory: unlimited".into(),
        Some(bytes) if bytes >= USUAL_LOCKED_MEMORY => {
            format!("locked memory: {} KiB", bytes >> 10)
        }
        Some(bytes) => format!(
            "locked memory: {} KiB\n  That is little for verbs. Raise it with `ulimit -l`, or with \
             memlock in /etc/security/limits.conf.",
            bytes >> 10
        ),
    })
}

fn try_shm() -> std::io::Result<()> {
    let builder = Builder::new().transport(Transport::Shm);
    let listener = builder.bind((Ipv4Addr::LOCALHOST, 0))?;
    builder.connect(listener.local_addr()?).map(drop)
}

fn describe(port: &PortInfo) -> String {
    let facts = [
        Some(format!("port {}: {}, {}", port.number, port.state, port.link_layer)),
        port.mtu.map(|mtu| format!("MTU {mtu}")),
        port.netdev.as_ref().map(|netdev| format!("interface {}", printable(netdev))),
    ];
    let addresses = port.addresses.iter().map(|address| format!("\n    address {address}"));
    let remedy = remedy(port).map(|remedy| format!("\n    {remedy}"));
    let facts = facts.into_iter().flatten().collect::<Vec<_>>().join(", ");
    [facts].into_iter().chain(addresses).chain(remedy).collect()
}

fn remedy(port: &PortInfo) -> Option<&'static str> {
    match (port.state, &port.netdev) {
        ("down", _) => Some("Check the cable, and bring the interface up."),
        ("initializing" | "armed", _) => Some("Start a subnet manager, such as opensm."),
        (_, None) => Some("Connections are made by IP address: load ib_ipoib and give it one."),
        _ if port.addresses.is_empty() => Some("Give the interface an IP address."),
        _ => None,
    }
}
