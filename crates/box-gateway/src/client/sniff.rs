//! What a connection speaks, by its first bytes.

use memchr::memmem;

const TLS_HANDSHAKE: u8 = 0x16;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
/// No method is longer.
const MAX_METHOD: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Speech {
    Tls,
    Http1,
    Http2,
    Other,
}

/// `None` until more has been said.
pub(crate) fn of_client(bytes: &[u8]) -> Option<Speech> {
    if *bytes.first()? == TLS_HANDSHAKE {
        return Some(Speech::Tls);
    } else if bytes.starts_with(HTTP2_PREFACE) {
        return Some(Speech::Http2);
    } else if HTTP2_PREFACE.starts_with(bytes) {
        return None;
    }
    let line = bytes.trim_ascii_start();
    let method = line.iter().take_while(|byte| byte.is_ascii_uppercase() || **byte == b'-').count();
    match line.split_at(method) {
        _ if memmem::find(bytes, b" HTTP/").is_some() => Some(Speech::Http1),
        ([_, ..], [b' ', b'/', ..]) | (b"CONNECT", [b' ', b'a'..=b'z' | b'0'..=b'9' | b'[', ..]) => {
            Some(Speech::Http1)
        }
        ([_, ..], [b' ', rest @ ..]) if rest.starts_with(b"http") => Some(Speech::Http1),
        (_, [] | [b' ']) if bytes.len() < MAX_METHOD => None,
        _ => Some(Speech::Other),
    }
}

/// Whether a server's first bytes are those of a web server. `None` until more has been said.
pub(crate) fn is_web_server(bytes: &[u8]) -> Option<bool> {
    match bytes {
        // A TLS alert or handshake, and HTTP/2's settings.
        [0x15 | 0x16, 3, ..] | [0, 0, _, 4, 0, 0, 0, 0, 0, ..] => Some(true),
        _ if bytes.starts_with(b"HTTP/") => Some(true),
        [] | [0x15 | 0x16] => None,
        _ if b"HTTP/".starts_with(bytes) => None,
        _ => Some(false),
    }
}

/// Looks for the first line of a request in a stream, however it is cut up.
#[derive(Default)]
pub(crate) struct RequestFinder {
    /// The latest bytes, in capitals and with each run of blanks as one space.
    recent: u64,
    /// Whether this word follows `GET`.
    after_get: bool,
}

impl RequestFinder {
    pub fn finds(&mut self, bytes: &[u8]) -> bool {
        // HTTP/0.9 has no version, and its target is a path or a URL of any scheme.
        let is_mark = |recent: u64, after_get: bool| {
            let [.., a, b, c, d, e] = recent.to_be_bytes();
            matches!(&[a, b, c, d, e], b"HTTP/" | b"GET /") || (after_get && [c, d, e] == *b"://")
        };
        bytes.iter().any(|&byte| {
            let byte = if matches!(byte, b'\t' | 0x0b | 0x0c) { b' ' } else { byte.to_ascii_uppercase() };
            if (byte, self.recent as u8) != (b' ', b' ') {
                self.recent = (self.recent << 8 | u64::from(byte)) & 0xff_ffff_ffff;
            }
            self.after_get = self.recent as u32 == u32::from_be_bytes(*b"GET ")
                || (self.after_get && !byte.is_ascii_whitespace());
            is_mark(self.recent, self.after_get)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_never_taken_for_another_protocol_however_it_is_cut() {
        for (request, speech) in [
            (&b"GET / HTTP/1.1\r\n"[..], Speech::Http1),
            (b"\r\nVERSION-CONTROL /x HTTP/1.1\r\n", Speech::Http1),
            (b"CONNECT a.test:443 HTTP/1.1\r\n", Speech::Http1),
            (b"PRI * HTTP/2.0\r\n", Speech::Http2),
            (b"\x16\x03\x01", Speech::Tls),
            (b"SSH-2.0-x\r\n", Speech::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Speech::Other),
            (b"PING\r\n", Speech::Other),
        ] {
            assert_eq!((1..=request.len()).find_map(|end| of_client(&request[..end])), Some(speech));
        }
    }

    #[test]
    fn a_disguised_request_is_found() {
        for (text, found) in [
            ("x y hTTp/1.1", true),
            ("\nget \t /secret\n", true),
            ("GET  web+x://a/b", true),
            ("GET key\r\nSET a b://c", false),
        ] {
            let mut finder = RequestFinder::default();
            assert_eq!(text.as_bytes().chunks(1).any(|byte| finder.finds(byte)), found, "{text}");
        }
    }
}
