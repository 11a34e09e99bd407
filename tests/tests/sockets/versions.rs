//! One port, and two IP versions.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr};

use sockets_direct::{Builder, Transport};

fn shm() -> Builder {
    Builder::new().transport(Transport::Shm)
}

#[test]
fn each_version_can_have_its_own_listener() {
    let old = shm().bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
    let port = old.local_addr().unwrap().port();
    let both = shm().bind((Ipv6Addr::UNSPECIFIED, port));
    assert_eq!(both.unwrap_err().kind(), ErrorKind::AddrInUse);
    let new = shm().only_v6(true).bind((Ipv6Addr::UNSPECIFIED, port)).unwrap();

    let client = shm().connect((Ipv6Addr::LOCALHOST, port)).unwrap();
    assert_eq!(new.accept().unwrap().1, client.local_addr().unwrap());
    let client = shm().connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    assert_eq!(old.accept().unwrap().1, client.local_addr().unwrap());
}

#[test]
fn the_ipv6_wildcard_takes_and_holds_both_versions() {
    let both = shm().bind((Ipv6Addr::UNSPECIFIED, 0)).unwrap();
    let port = both.local_addr().unwrap().port();
    let shadow = shm().bind((Ipv4Addr::LOCALHOST, port));
    assert_eq!(shadow.unwrap_err().kind(), ErrorKind::AddrInUse);

    let _client = shm().connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    assert_eq!(both.accept().unwrap().1.ip(), Ipv4Addr::LOCALHOST.to_ipv6_mapped());
}
