//! What must hold of the parsers for any input. The fuzz targets and the seeded tests both call these.

use box_core::host::Host;
use box_core::url;

use crate::client::sniff::{RequestFinder, Speech, is_web_server, of_client};
use crate::directory::Destination;

/// The input is an authority, a space and a path.
pub fn targets(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (authority, path) = text.split_once(' ').unwrap_or((&text, &text));
    if let Some(to) = Destination::parse(authority, Some(443)) {
        let written = to.host.with_port(to.port);
        assert_eq!(Host::parse(to.host.as_str()).as_ref(), Some(&to.host));
        assert_eq!(Destination::parse(&written, None).as_ref(), Some(&to));
        let read: hyper::http::uri::Authority = written.parse().expect("a host is an authority");
        assert_eq!((read.host(), read.port_u16()), (&*to.host.in_url(), Some(to.port)));
    }
    let Ok(canonical) = url::canonical(path) else { return };
    assert_eq!(url::canonical(&canonical).as_ref(), Ok(&canonical));
    for own in url::aliases(&canonical).iter().chain([&canonical]) {
        assert!(own.starts_with('/') && own.split('/').all(|segment| segment != ".."), "{own}");
    }
}

/// Where a stream is cut must not hide a request.
pub fn sniffing(bytes: &[u8]) {
    let prefixes = || (0..=bytes.len()).map(|end| &bytes[..end]);
    let mut finder = RequestFinder::default();
    let found = bytes.chunks(1).any(|byte| finder.finds(byte));
    assert_eq!(RequestFinder::default().finds(bytes), found);
    assert!(found || memchr::memmem::find(bytes, b"HTTP/").is_none());
    // A connection is decided at the first answer, which must come soon.
    assert!(bytes.len() < 64 || prefixes().take(64).any(|own| of_client(own).is_some()));
    if prefixes().take(64).find_map(of_client) == Some(Speech::Tls) {
        assert_eq!(of_client(bytes), Some(Speech::Tls));
    }
    assert!(bytes.len() < 9 || is_web_server(bytes).is_some());
}
