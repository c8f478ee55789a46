//! One reading of a request's host and path, used for the decision, the credential and the wire.

use box_core::host::Host;
use hyper::header::HOST;
use hyper::http::request::Parts;
use hyper::http::uri::Authority;

use crate::directory::Destination;

/// Whether the request has one `Host`, and names nothing but the destination that was connected to.
pub(crate) fn names_only(request: &Parts, destination: &Destination) -> bool {
    let agrees = |authority: &Authority| {
        !authority.as_str().contains('@')
            && Host::parse(authority.host()).as_ref() == Some(&destination.host)
            && (authority.as_str() == authority.host() || authority.port_u16() == Some(destination.port))
    };
    let mut hosts = request.headers.get_all(HOST).iter();
    hosts.next().and_then(|host| Authority::try_from(host.as_bytes()).ok()).is_some_and(|host| agrees(&host))
        && hosts.next().is_none()
        && request.uri.authority().is_none_or(agrees)
}

/// Decodes unreserved escapes and removes dot segments. `None` if an escape is malformed, since
/// decoding around it could make a new one.
pub(crate) fn path(written: &str) -> Option<String> {
    let mut pieces = written.strip_prefix('/')?.split('%');
    let mut decoded = pieces.next()?.to_owned();
    for piece in pieces {
        let (digits, rest) =
            piece.split_at_checked(2).filter(|(d, _)| d.bytes().all(|b| b.is_ascii_hexdigit()))?;
        match u8::from_str_radix(digits, 16).ok()? {
            byte if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => decoded.push(byte.into()),
            _ => decoded.extend(["%", &digits.to_ascii_uppercase()]),
        }
        decoded.push_str(rest);
    }
    let mut segments = Vec::new();
    for segment in decoded.split('/') {
        match segment {
            "." => {}
            ".." => drop(segments.pop()),
            segment => segments.push(segment),
        }
    }
    if matches!(decoded.rsplit('/').next(), Some("." | "..")) {
        segments.push("");
    }
    Some(format!("/{}", segments.join("/")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_one_spelling() {
        for (written, canonical) in [
            ("/", Some("/")),
            ("/api/%63hat.postMessage", Some("/api/chat.postMessage")),
            ("/a/%2e%2E/b", Some("/b")),
            ("/a/b/..", Some("/a/")),
            ("/../../a/./b/", Some("/a/b/")),
            ("/@scope%2fname", Some("/@scope%2Fname")),
            ("/%252e", Some("/%252e")),
            ("/%%32e", None),
            ("/a%", None),
            ("*", None),
        ] {
            assert_eq!(path(written).as_deref(), canonical, "{written}");
            assert_eq!(canonical.and_then(path).as_deref(), canonical, "{written} twice");
        }
    }
}
