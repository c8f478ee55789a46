//! Sets a workload's screen aside for a question, and puts it back.

use std::num::NonZeroU16;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Past this much held output, the workload waits for the answer too.
const MAX_HELD: usize = 8 << 20;
/// Ends any sequence that the workload has begun, and undoes whatever could hide a question or disguise its keys.
const PLAIN: &str = "\x18\x1b\\\x1b[?2026l\x1b[0m\x0f\x1b(B\x1b[?6l\x1b[?25h\x1b[>0u";

/// A terminal can keep a main screen by itself. What a full-screen program has drawn is kept here.
pub struct Aside {
    model: vt100::Parser,
    /// While the screen is aside: what the workload has written since.
    held: Option<Vec<u8>>,
}

fn model((rows, columns): (usize, usize)) -> (NonZeroU16, NonZeroU16) {
    let side = |length: usize| NonZeroU16::new(length.min(1000) as u16).unwrap_or(NonZeroU16::MIN);
    (side(rows), side(columns))
}

impl Aside {
    pub fn new(size: (usize, usize)) -> Self {
        let (rows, columns) = model(size);
        Self { model: vt100::Parser::new(rows, columns, 0), held: None }
    }

    pub fn resize(&mut self, size: (usize, usize)) {
        let (rows, columns) = model(size);
        self.model.set_size(rows, columns);
    }

    pub fn is_aside(&self) -> bool {
        self.held.is_some()
    }

    pub fn has_room(&self) -> bool {
        self.held.as_ref().is_none_or(|held| held.len() < MAX_HELD)
    }

    /// Takes the workload's output. False if it is held back.
    pub fn passes(&mut self, output: &[u8]) -> bool {
        if let Some(held) = &mut self.held {
            held.extend_from_slice(output);
            return false;
        }
        // No output of a sandbox's may end the run.
        if catch_unwind(AssertUnwindSafe(|| self.model.process(output))).is_err() {
            let (rows, columns) = self.model.screen().size();
            self.model = vt100::Parser::new(rows, columns, 0);
        }
        true
    }

    /// What undoes the modes that a program which has crashed would leave on.
    pub fn leftovers(&self) -> String {
        let screen = self.model.screen();
        let modes = [
            (screen.alternate_screen(), "\x1b[?1049l\x1b[0m"),
            (screen.hide_cursor(), "\x1b[?25h"),
            (screen.bracketed_paste(), "\x1b[?2004l"),
            (screen.application_cursor() || screen.application_keypad(), "\x1b[?1l\x1b>"),
            (
                screen.mouse_protocol_mode() != vt100::MouseProtocolMode::None,
                "\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l",
            ),
        ];
        modes.into_iter().filter_map(|(is_on, off)| is_on.then_some(off)).collect()
    }

    /// What makes room for a question.
    pub fn enter(&mut self) -> String {
        self.held = Some(Vec::new());
        format!(
            "\x18\x1b\\{}{PLAIN}\x1b[2J",
            if self.model.screen().alternate_screen() { "" } else { "\x1b[?1049h" }
        )
    }

    /// What puts the screen back, and the output that is to follow it.
    pub fn leave(&mut self) -> (String, Vec<u8>) {
        let screen = self.model.screen();
        let restored = match screen.alternate_screen() {
            true => screen.contents_formatted(),
            false => format!("\x1b[?1049l{}", if screen.hide_cursor() { "\x1b[?25l" } else { "" }),
        };
        (format!("\x1b[<u{restored}"), self.held.take().unwrap_or_default())
    }
}
