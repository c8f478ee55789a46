//! Follows the messages of a binary stream, so that redaction never holds the end of one back.

use crate::reply::ReplyError;

pub(crate) struct Envelope {
    /// Whether a flag byte comes before each length, as in gRPC. In AWS's event streams a length counts itself.
    flagged: bool,
    /// How much of the current message's head has passed, and its length so far.
    head: usize,
    left: usize,
}

impl Envelope {
    pub fn of(content_type: &[u8]) -> Option<Self> {
        let is = |start: &str| content_type.starts_with(start.as_bytes());
        let flagged =
            (is("application/grpc") && !is("application/grpc-web-text")) || is("application/connect+");
        (flagged || is("application/vnd.amazon.eventstream")).then_some(Self { flagged, head: 0, left: 0 })
    }

    /// Whether `data` ends where a message does.
    pub fn advance(&mut self, mut data: &[u8]) -> Result<bool, ReplyError> {
        let whole = 4 + usize::from(self.flagged);
        while let Some(&byte) = data.first() {
            let taken = if self.head == whole { self.left.min(data.len()) } else { 1 };
            match self.head {
                0 if self.flagged && byte & 1 != 0 => return Err(ReplyError::Compressed),
                0 if self.flagged => self.head = 1,
                head if head == whole => self.left -= taken,
                3 if !self.flagged => {
                    (self.head, self.left) = (4, (self.left << 8 | usize::from(byte)).saturating_sub(4))
                }
                head => (self.head, self.left) = (head + 1, self.left << 8 | usize::from(byte)),
            }
            if (self.head, self.left) == (whole, 0) {
                self.head = 0;
            }
            data = &data[taken..];
        }
        Ok(self.head == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_message_is_one() {
        for (kind, stream, ends) in [
            ("application/grpc+proto", &b"\0\0\0\0\x02ab\0\0\0\0\0"[..], [7, 12]),
            ("application/vnd.amazon.eventstream", b"\0\0\0\x06ab\0\0\0\x05c", [6, 11]),
        ] {
            let mut envelope = Envelope::of(kind.as_bytes()).unwrap();
            let found: Vec<_> =
                (1..=stream.len()).filter(|&end| envelope.advance(&stream[end - 1..end]).unwrap()).collect();
            assert_eq!(found, ends);
        }
    }
}
