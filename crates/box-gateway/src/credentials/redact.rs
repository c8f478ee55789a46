//! Removes echoes of a secret from a reply as it streams.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use memchr::memmem::Finder;

const REDACTED: &[u8] = b"[REDACTED]";

/// Every way in which some secrets are known to be written. Longest first, in case one holds another.
#[derive(Clone, Default)]
pub(crate) struct Spellings(Arc<Vec<Finder<'static>>>);

impl Spellings {
    pub fn new(mut texts: Vec<Vec<u8>>) -> Self {
        texts.retain(|text| !text.is_empty());
        texts.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        texts.dedup();
        Self(Arc::new(texts.iter().map(|text| Finder::new(text).into_owned()).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn texts(&self) -> impl Iterator<Item = Vec<u8>> {
        self.0.iter().map(|finder| finder.needle().to_vec())
    }
}

/// What is sure to be in the Base64 of any text that holds `secret`: one for each place in a group of three.
pub(super) fn in_base64(secret: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let cores = (0..3).filter_map(|skipped| secret.get(skipped..)).map(|rest| &rest[..rest.len() / 3 * 3]);
    cores.filter(|core| core.len() >= 6).map(|core| STANDARD.encode(core).into_bytes())
}

/// `None` if `text` does not hold `old`.
pub(super) fn replace(text: &[u8], old: &Finder, new: &[u8]) -> Option<Vec<u8>> {
    let (mut replaced, mut copied) = (Vec::new(), 0);
    for start in old.find_iter(text) {
        replaced.extend_from_slice(&text[copied..start]);
        replaced.extend_from_slice(new);
        copied = start + old.needle().len();
    }
    (copied > 0).then(|| [&replaced, &text[copied..]].concat())
}

pub(crate) struct Redactor {
    spellings: Spellings,
    /// The end of the last chunk, if a secret could start there.
    held: Bytes,
    /// For a body whose length has been given already.
    pub keeps_length: bool,
}

impl Redactor {
    pub fn new(spellings: Spellings) -> Self {
        Self { spellings, held: Bytes::new(), keeps_length: false }
    }

    pub fn finds(&self, text: &[u8]) -> bool {
        self.spellings.0.iter().any(|secret| secret.find(text).is_some())
    }

    fn redact(&self, text: Bytes, keeps_length: bool) -> Bytes {
        self.spellings.0.iter().fold(text, |text, secret| {
            if secret.find(&text).is_none() {
                return text;
            }
            let mut mark = REDACTED.to_vec();
            mark.resize(if keeps_length { secret.needle().len() } else { mark.len() }, b'*');
            replace(&text, secret, &mark).map_or(text, Bytes::from)
        })
    }

    /// For a text apart from the stream, which must keep its length.
    pub fn in_place(&self, text: Bytes) -> Bytes {
        self.redact(text, true)
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        let echoes = |name: &&HeaderName| {
            let holds = |secret: &[u8]| {
                name.as_str().as_bytes().windows(secret.len()).any(|part| part.eq_ignore_ascii_case(secret))
            };
            self.spellings.0.iter().any(|secret| holds(secret.needle()))
        };
        for name in headers.keys().filter(echoes).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        for value in headers.values_mut().filter(|value| self.finds(value.as_bytes())) {
            let redacted = self.redact(Bytes::copy_from_slice(value.as_bytes()), false);
            *value = HeaderValue::from_maybe_shared(redacted).unwrap_or(HeaderValue::from_static(""));
        }
    }

    /// What can be passed on now. A last word waits, since it could be the start of a secret. Whether it
    /// really is must make no difference, or a sandbox could learn the secret by guessing a byte at a time.
    pub fn chunk(&mut self, chunk: Bytes) -> Bytes {
        let mut text = self.joined(chunk);
        let secrets = &self.spellings.0;
        let window =
            text.len().saturating_sub(secrets.first().map_or(1, |longest| longest.needle().len()) - 1);
        let in_word = |byte: &u8| {
            byte.is_ascii_alphanumeric()
                || b"%+-./:=\\_~".contains(byte)
                || secrets.iter().any(|secret| secret.needle().contains(byte))
        };
        let mut cut =
            text[window..].iter().rposition(|byte| !in_word(byte)).map_or(window, |last| window + last + 1);
        // A whole secret can reach into that word, and must not be cut.
        let spans = |cut: usize| {
            secrets.iter().find_map(|secret| {
                let from = cut.saturating_sub(secret.needle().len() - 1);
                secret
                    .find(&text[from..])
                    .map(|at| from + at)
                    .filter(|&at| at < cut)
                    .map(|at| at + secret.needle().len())
            })
        };
        while let Some(end) = spans(cut) {
            cut = end;
        }
        self.held = Bytes::copy_from_slice(&text.split_off(cut));
        self.redact(text, self.keeps_length)
    }

    /// The last chunk of a body or of a message, with all that was waiting.
    pub fn last(&mut self, chunk: Bytes) -> Bytes {
        let text = self.joined(chunk);
        self.redact(text, self.keeps_length)
    }

    fn joined(&mut self, chunk: Bytes) -> Bytes {
        let held = std::mem::take(&mut self.held);
        if held.is_empty() { chunk } else { [held, chunk].concat().into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed(secrets: &[&str], reply: &str, size: usize, keeps_length: bool) -> String {
        let spellings = Spellings::new(secrets.iter().map(|secret| secret.as_bytes().to_vec()).collect());
        let mut redactor = Redactor { keeps_length, ..Redactor::new(spellings) };
        let chunks = reply.as_bytes().chunks(size).map(Bytes::copy_from_slice);
        let mut passed: Vec<u8> = chunks.flat_map(|chunk| redactor.chunk(chunk)).collect();
        passed.extend(redactor.last(Bytes::new()));
        String::from_utf8(passed).unwrap()
    }

    #[test]
    fn a_secret_is_redacted_however_the_reply_is_split() {
        for (secrets, reply, keeps_length, expected) in [
            (
                &["sk-abab"][..],
                "sk-sk-abab then sk-ababsk-abab, and sk-aba",
                false,
                "sk-[REDACTED] then [REDACTED][REDACTED], and sk-aba",
            ),
            (&["secrets"], "secretsecrets s", false, "[REDACTED]ecrets s"),
            (&["token", "token-and-more"], "token-and-more token-and", false, "[REDACTED] [REDACTED]-and"),
            (&["a-longer-secret"], "(a-longer-secret)", true, "([REDACTED]*****)"),
        ] {
            for size in 1..=reply.len() {
                assert_eq!(passed(secrets, reply, size, keeps_length), expected, "chunks of {size}");
            }
        }
    }

    #[test]
    fn an_event_is_not_held_back() {
        let mut redactor = Redactor::new(Spellings::new(vec![b"sk-abab".to_vec()]));
        assert_eq!(redactor.chunk(Bytes::from_static(b"data: s\n\n")), "data: s\n\n");
    }

    #[test]
    fn a_right_guess_is_held_back_no_more_than_a_wrong_one() {
        for guess in ["echo _sk-ab", "echo _sk-zz"] {
            let mut redactor = Redactor::new(Spellings::new(vec![b"sk-abababab".to_vec()]));
            assert_eq!(redactor.chunk(Bytes::from_static(guess.as_bytes())), "echo ");
        }
    }

    #[test]
    fn a_password_is_found_in_base64_whatever_its_user() {
        let redactor = Redactor::new(Spellings::new(in_base64(b"hunter2-hunter2").collect()));
        for user in ["", "a", "ab", "abc"] {
            assert!(redactor.finds(STANDARD.encode(format!("{user}:hunter2-hunter2")).as_bytes()));
        }
    }
}
