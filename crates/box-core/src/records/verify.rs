//! Checks the hash chain of a run's records.

use std::io;
use std::path::Path;

use ring::digest::{Context, SHA256};

use super::files::{Part, rotated};
use super::read::Header;
use crate::text::hex;

pub(super) const HASH_KEY: &str = ",\"hash\":\"";

/// A line's hash, from that of the line before and its own text up to [`HASH_KEY`].
pub(super) fn link(previous: &[u8], text: &[u8]) -> String {
    let mut digest = Context::new(&SHA256);
    digest.update(previous);
    digest.update(text);
    hex(digest.finish().as_ref())
}

fn split(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let line = line.strip_suffix(b"\"}\n")?;
    let (text, hash) = line.split_at_checked(line.len().checked_sub(64)?)?;
    Some((text.strip_suffix(HASH_KEY.as_bytes())?, hash))
}

pub struct Verdict {
    pub lines: u64,
    /// The last line's hash.
    pub hash: String,
    /// The first place at which the chain does not hold.
    pub fault: Option<String>,
    /// What cannot be shown about it.
    pub doubts: Vec<&'static str>,
}

/// `parts` are those of one run, in order.
pub fn verify(directory: &Path, parts: &[Part]) -> io::Result<Verdict> {
    let mut verdict = Verdict { lines: 0, hash: String::new(), fault: None, doubts: Vec::new() };
    let (mut previous, mut next, mut ended) = (Some(Vec::new()), 1, false);
    // Asked first, or a run that ends meanwhile would seem to have been cut short.
    let live = parts.iter().any(Part::is_live);
    for part in parts {
        if part.number != next {
            previous = None;
            if next == 1 && rotated(directory).is_some() {
                verdict.doubts.push("its start has been rotated away");
            } else {
                verdict
                    .fault
                    .get_or_insert(format!("{}: the part before this one is missing", part.path.display()));
            }
        }
        let mut number = 0;
        let unfinished = part.each_line(|line| {
            number += 1;
            let (text, hash) = split(line).unwrap_or_default();
            let header = serde_json::from_slice::<Header>(line).ok().filter(|header| header.run == part.run);
            if header.is_none()
                || previous.as_ref().is_some_and(|previous| link(previous, text).as_bytes() != hash)
            {
                let what = "this line was edited or moved, or the one before it was removed";
                verdict.fault.get_or_insert(format!("{}:{number}: {what}", part.path.display()));
            }
            (previous, ended) =
                (Some(hash.to_vec()), ended || header.is_some_and(|header| header.kind == "end"));
        })?;
        if unfinished && ended {
            verdict.fault.get_or_insert(format!(
                "{}:{}: this was added after the end",
                part.path.display(),
                number + 1
            ));
        }
        (verdict.lines, next) = (verdict.lines + number, part.number + 1);
    }
    if verdict.lines == 0 && !live {
        verdict.doubts.push("it is empty: it was killed at its start, or its lines were removed");
    } else if !ended {
        verdict.doubts.push(if live {
            "it is still running"
        } else {
            "it has no end: it was killed, or its last lines were removed"
        });
    }
    verdict.hash = String::from_utf8_lossy(&previous.unwrap_or_default()).into();
    Ok(verdict)
}
