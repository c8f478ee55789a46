//! Server-sent events, as far as finding the message in each.

use box_core::mcp::MAX_MESSAGE;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use memchr::memchr2;

use crate::reply::{Reply, ReplyError};

const MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Events {
    body: Reply,
    buffer: BytesMut,
    /// How far the buffer has been searched, and where the line that was reached starts.
    searched: usize,
    line: usize,
    /// Whether the last line ended in a carriage return, which a line feed may still follow.
    returned: bool,
}

/// With its blank line.
pub(super) struct Event(pub Bytes);

impl Events {
    pub fn new(body: Reply) -> Self {
        Self { body, buffer: BytesMut::new(), searched: 0, line: 0, returned: false }
    }

    /// An event that the stream ends in the middle of is dropped, as a client should drop it.
    pub async fn next(&mut self) -> Result<Option<Event>, ReplyError> {
        loop {
            while let Some(found) = memchr2(b'\r', b'\n', &self.buffer[self.searched..]) {
                let end = self.searched + found;
                let (blank, feed) = (end == self.line, self.buffer[end] == b'\n');
                let continues = blank && feed && self.returned;
                let whole = !feed && self.buffer.get(end + 1) == Some(&b'\n');
                let next = end + 1 + usize::from(whole);
                (self.searched, self.line, self.returned) = (next, next, !feed && !whole);
                // The rest of an event's ending goes on by itself, since a client may be waiting for it.
                if blank && (!continues || end == 0) {
                    (self.searched, self.line) = (0, 0);
                    return Ok(Some(Event(self.buffer.split_to(next).freeze())));
                }
            }
            self.searched = self.buffer.len();
            if self.searched > MAX_MESSAGE {
                return Err(ReplyError::LargeMessage);
            }
            let Some(frame) = self.body.frame().await.transpose()? else { return Ok(None) };
            self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }
}

impl Event {
    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        let text = self.0.strip_prefix(MARK).unwrap_or(&self.0);
        text.split(|byte| matches!(byte, b'\r' | b'\n'))
            .filter(|line| !line.is_empty() && !line.starts_with(MARK))
    }

    /// A client skips the mark only at the start of a stream, so it could read this event otherwise.
    pub fn is_marked(&self) -> bool {
        self.0.starts_with(MARK)
    }

    pub fn has_id(&self) -> bool {
        self.lines().any(|line| line.starts_with(b"id:"))
    }

    /// `None` if it has no data, or only says where the older transport takes its requests.
    pub fn message(&self) -> Option<Bytes> {
        let data: Vec<_> = self.lines().filter_map(|line| line.strip_prefix(b"data:")).collect();
        let message = if let [line] = data[..] { self.0.slice_ref(line) } else { data.join(&b'\n').into() };
        let start = message.trim_ascii_start();
        (!start.is_empty() && !start.starts_with(b"/") && !start.starts_with(b"http")).then_some(message)
    }

    /// The same event with another message, or with none, so that its id still counts.
    pub fn with(&self, message: Option<&[u8]>) -> Bytes {
        let others =
            self.lines().filter(|line| !line.starts_with(b"data:")).map(|line| [&b""[..], line, b"\n"]);
        let data =
            message.into_iter().flat_map(|message| message.split(|byte| matches!(byte, b'\r' | b'\n')));
        let lines: Vec<_> = others
            .chain(data.map(|line| [&b"data: "[..], line, b"\n"]))
            .flatten()
            .chain([&b"\n"[..]])
            .collect();
        lines.concat().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_message_is_found_however_its_lines_end_and_are_cut() {
        let stream = "\u{feff}data: 1\r\n\r\n: note\n\nid: 7\rdata: [2,\rdata:3]\r\rdata: /post\n\ndata: 4\r\n\ndata: cut";
        for size in 1..=stream.len() {
            let (sender, body) = Reply::piped();
            tokio::spawn(async move {
                for chunk in stream.as_bytes().chunks(size) {
                    sender.send(Ok(chunk.into())).await.unwrap();
                }
            });
            let (mut events, mut messages, mut passed) = (Events::new(body), Vec::new(), Vec::new());
            while let Some(event) = events.next().await.unwrap() {
                messages.extend(event.message());
                passed.extend(event.0);
            }
            assert_eq!(messages, [" 1", " [2,\n3]", " 4"], "chunks of {size}");
            assert_eq!(passed, stream.strip_suffix("data: cut").unwrap().as_bytes());
        }
    }
}
