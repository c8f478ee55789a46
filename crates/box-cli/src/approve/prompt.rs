//! One question on a terminal: what is drawn, and what the keys mean.

use std::time::{Duration, Instant};

use box_core::approvals::{Answer, Question, Reach, Scope};
use box_core::text::printable;

/// Keys count only after the keyboard has been still for this long, so that what was meant for the agent answers nothing.
const STILL: Duration = Duration::from_millis(600);
const MAX_LINE: usize = 24;

pub struct Prompt {
    pub question: Question,
    /// How many others are waiting.
    pub others: usize,
    /// What went wrong with the last answer.
    pub note: String,
    line: String,
    /// `None` once keys count.
    still_at: Option<Instant>,
    sequence: Sequence,
    last_input: Instant,
}

/// A sandbox can make a terminal send these, by asking it something before the question appears.
#[derive(Clone, Copy, PartialEq)]
enum Sequence {
    None,
    Begun,
    Control,
    Text,
}

fn parse(line: &str) -> Option<Answer> {
    let mut words = line.split_whitespace();
    let allow = match words.next()? {
        "y" | "yes" => true,
        "n" | "no" => false,
        _ => return None,
    };
    let reach = |word| {
        [("1", Reach::Exact), ("2", Reach::Prefix), ("3", Reach::All)]
            .into_iter()
            .find(|(own, _)| *own == word)
    };
    let scope = |word| {
        [("run", Scope::Run), ("project", Scope::Project), ("user", Scope::User)]
            .into_iter()
            .find(|(own, _)| own.starts_with(word))
    };
    let rule = match words.collect::<Vec<_>>()[..] {
        [] => None,
        [what] => Some((Scope::Run, reach(what)?.1)),
        [what, whom] => Some((scope(whom)?.1, reach(what)?.1)),
        _ => return None,
    };
    Some(Answer { allow, rule })
}

/// Characters outside ASCII are taken to be wide, so that no line is ever too long.
fn wrap(text: &str, columns: usize) -> Vec<String> {
    let (mut lines, mut width) = (vec![String::new()], 0);
    for c in text.chars() {
        let own = if c.is_ascii() { 1 } else { 2 };
        if width + own >= columns {
            lines.push("         ".into());
            width = 9;
        }
        width += own;
        lines.last_mut().into_iter().for_each(|line| line.push(c));
    }
    lines
}

/// Each line goes to its own row, whatever the terminal's modes are, and the cursor stays after the last.
pub fn paint(lines: &[String], (rows, columns): (usize, usize)) -> String {
    let fitted = lines.iter().take(rows).map(|line| wrap(line, columns).swap_remove(0));
    fitted.enumerate().map(|(row, line)| format!("\x1b[{};1H\x1b[2K{line}", row + 1)).collect::<String>()
        + "\x1b[J"
}

impl Prompt {
    pub fn new(question: Question, others: usize) -> Self {
        let (note, line, now) = (String::new(), String::new(), Instant::now());
        Self {
            question,
            others,
            note,
            line,
            still_at: Some(now + STILL),
            sequence: Sequence::None,
            last_input: now,
        }
    }

    /// Call it with no input too, as time passes.
    pub fn press(&mut self, input: &[u8]) -> Option<Answer> {
        // What has only now been read may have been typed at any time since the last look.
        self.still_at.take_if(|still| input.is_empty() && Instant::now() >= *still);
        if !input.is_empty() && std::mem::replace(&mut self.last_input, Instant::now()).elapsed() > STILL {
            self.sequence = Sequence::None;
        }
        for &byte in input {
            let before = self.sequence;
            self.sequence = match (before, byte) {
                (_, 0x1b) => Sequence::Begun,
                (Sequence::Begun, b'[' | b'O') | (Sequence::None, 0x9b) | (Sequence::Control, ..0x40) => {
                    Sequence::Control
                }
                (Sequence::Begun, b']' | b'P' | b'_' | b'^' | b'X') | (Sequence::None, 0x90 | 0x9d) => {
                    Sequence::Text
                }
                (Sequence::Text, 7 | 0x9c) => Sequence::None,
                (Sequence::Text, _) => Sequence::Text,
                _ => Sequence::None,
            };
            match byte {
                _ if before != Sequence::None || self.sequence != Sequence::None => {}
                _ if self.still_at.is_some() => self.still_at = Some(Instant::now() + STILL),
                3 => return Some(Answer { allow: false, rule: None }),
                b'\r' | b'\n' => match parse(&std::mem::take(&mut self.line).to_lowercase()) {
                    Some(answer) => return Some(answer),
                    None => self.note = "That is not one of the answers.".into(),
                },
                8 | 0x7f => _ = self.line.pop(),
                b' '..=b'~' if self.line.len() < MAX_LINE => self.line.push(byte.into()),
                _ => {}
            }
        }
        None
    }

    pub fn lines(&self, (rows, columns): (usize, usize)) -> Vec<String> {
        let covers = |number, reach| format!("  {number}  {}", self.question.covers(reach));
        let end = [
            String::new(),
            "y allows it once, and n denies it once. To make a rule, add what it covers:".into(),
            covers(1, Reach::Exact),
            covers(2, Reach::Prefix),
            covers(3, Reach::All),
            "and whether it is for this run, the project or the user, as in `y 2 project`.".into(),
            printable(&self.note).into(),
            if self.still_at.is_some() {
                "Keys are ignored for a moment.".into()
            } else {
                format!("Your answer, then Enter: {}", self.line)
            },
        ];
        let others =
            if self.others > 0 { format!(" {} more are waiting.", self.others) } else { String::new() };
        let mut lines = vec![format!("box needs your approval.{others}"), String::new()];
        lines.extend(self.question.lines().iter().flat_map(|line| wrap(line, columns)));
        let room = rows.saturating_sub(end.len()).max(2);
        if lines.len() > room {
            let hidden = lines.len() - room + 1;
            lines.truncate(room - 1);
            lines.push(format!(
                "{hidden} LINES ARE NOT SHOWN. `box approve`, in another terminal, prints them all."
            ));
        }
        lines.extend(end);
        lines.split_off(lines.len().saturating_sub(rows))
    }
}
