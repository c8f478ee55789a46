//! The stdio transport's framing: one message a line.

use std::io::{self, BufRead, BufReader, Read};

use box_core::mcp::MAX_MESSAGE;

/// A buffer that has grown past this is given back.
const KEPT: usize = 1 << 16;

pub(crate) enum Line<'a> {
    /// With its newline.
    Whole(&'a [u8]),
    /// Past the limit, and skipped.
    TooLong,
}

pub(crate) struct Lines<R> {
    reader: BufReader<R>,
    line: Vec<u8>,
}

impl<R: Read> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader: BufReader::with_capacity(KEPT, reader), line: Vec::new() }
    }

    /// The next line that is not blank, or `None` at the end.
    pub fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        loop {
            self.line.clear();
            self.line.shrink_to(KEPT);
            if self.reader.by_ref().take(MAX_MESSAGE as u64 + 1).read_until(b'\n', &mut self.line)? == 0 {
                return Ok(None);
            }
            if !self.line.ends_with(b"\n") {
                if self.line.len() > MAX_MESSAGE {
                    self.reader.skip_until(b'\n')?;
                    return Ok(Some(Line::TooLong));
                }
                self.line.push(b'\n');
            }
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some(Line::Whole(&self.line)));
            }
        }
    }
}
