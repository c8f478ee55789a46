//! Removes echoes of a secret from a reply as it streams.

use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use memchr::memmem;

const REDACTED: &[u8] = b"[REDACTED]";

/// `None` if `text` does not hold `old`.
pub(crate) fn replace(text: &[u8], old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let (mut replaced, mut copied) = (Vec::new(), 0);
    for start in memmem::find_iter(text, old) {
        replaced.extend_from_slice(&text[copied..start]);
        replaced.extend_from_slice(new);
        copied = start + old.len();
    }
    (copied > 0).then(|| [&replaced, &text[copied..]].concat())
}

pub(crate) struct Redactor {
    /// Longest first, in case one holds another.
    secrets: Vec<Vec<u8>>,
    /// The end of the last chunk, if a secret could start there.
    held: Bytes,
}

impl Redactor {
    pub fn new(mut secrets: Vec<Vec<u8>>) -> Self {
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { secrets, held: Bytes::new() }
    }

    fn redact(&self, text: Bytes) -> Bytes {
        self.secrets
            .iter()
            .fold(text, |text, secret| replace(&text, secret, REDACTED).map_or(text, Bytes::from))
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        let echoes = |name: &&hyper::header::HeaderName| {
            let holds =
                |secret: &Vec<u8>| memmem::find(name.as_ref(), &secret.to_ascii_lowercase()).is_some();
            self.secrets.iter().any(holds)
        };
        for name in headers.keys().filter(echoes).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            if self.secrets.iter().any(|secret| memmem::find(value.as_bytes(), secret).is_some()) {
                let redacted = self.redact(Bytes::copy_from_slice(value.as_bytes()));
                *value = HeaderValue::from_maybe_shared(redacted).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    /// What can be passed on now. Only a possible start of a secret waits, so events are not delayed.
    pub fn chunk(&mut self, chunk: Bytes) -> Bytes {
        let joined = if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let mut text = self.redact(joined);
        let longest = self.secrets.first().map_or(0, Vec::len);
        let begun = |start: &usize| self.secrets.iter().any(|secret| secret.starts_with(&text[*start..]));
        let start = (text.len().saturating_sub(longest)..text.len()).find(begun).unwrap_or(text.len());
        self.held = text.split_off(start);
        text
    }

    /// What was waiting when the body ended.
    pub fn rest(&mut self) -> Bytes {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_redacted_however_the_reply_is_split() {
        let reply = b"sk-sk-abab then sk-ababsk-abab, and sk-aba";
        for size in 1..=reply.len() {
            let mut redactor = Redactor::new(vec![b"sk-abab".to_vec()]);
            let mut passed: Vec<u8> =
                reply.chunks(size).flat_map(|chunk| redactor.chunk(Bytes::copy_from_slice(chunk))).collect();
            passed.extend(redactor.rest());
            assert_eq!(passed, b"sk-[REDACTED] then [REDACTED][REDACTED], and sk-aba", "chunks of {size}");
        }
    }

    #[test]
    fn an_event_is_not_held_back() {
        let mut redactor = Redactor::new(vec![b"sk-abab".to_vec()]);
        assert_eq!(redactor.chunk(Bytes::from_static(b"data: s\n\n")), "data: s\n\n");
    }
}
