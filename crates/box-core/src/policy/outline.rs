//! Where each rule is in a policy's text and which tools it names, which Dogwood does not expose.

use crate::{LoadError, SourceFile};

/// Dogwood and Cedar recurse once for each level and for each operator in a chain.
const MAX_NESTING: usize = 64;
const MAX_OPERATORS: usize = 2000;
/// Operators that are words, and nest without brackets.
const PREFIXES: [&str; 6] = ["if", "formerly", "previous", "since", "exists", "where"];

#[derive(Default)]
pub(super) struct Outline<'a> {
    pub rules: Vec<std::ops::Range<usize>>,
    /// The name and the offset of each.
    pub macros: Vec<(&'a str, usize)>,
    /// Each action outside `Box`: its namespace, its name as it is written, and its offset.
    pub tools: Vec<(&'a str, &'a str, usize)>,
}

/// The namespace of the action whose name starts after `before`.
fn namespace(before: &str) -> Option<&str> {
    let strip = |text, end| str::trim_end(text).strip_suffix(end);
    let before = strip(strip(strip(before, "::")?, "Action")?, "::")?.trim_end();
    before.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()
}

/// Refuses a text that would overflow the parser's stack.
pub(super) fn of(file: &SourceFile) -> Result<Outline<'_>, LoadError> {
    let text = &file.text;
    let mut outline = Outline::default();
    let (mut depth, mut operators, mut in_statement) = (0usize, 0, false);
    let mut bytes = text.bytes().enumerate();
    while let Some((offset, byte)) = bytes.next() {
        if byte == b'/' && text[offset..].starts_with("//") {
            bytes.find(|&(_, byte)| byte == b'\n');
            continue;
        }
        if !in_statement && byte.is_ascii_graphic() {
            in_statement = true;
            if text[offset..].starts_with("def") {
                // As in `def temporal NAME`, where a comment can stand between the words.
                let head = text[offset..].lines().map(|line| line.split("//").next().unwrap_or_default());
                let words = head
                    .flat_map(|line| line.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_'))
                    .filter(|word| !word.trim().is_empty());
                let name = words
                    .map(|word| word.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_'))
                    .nth(2);
                outline.macros.push((name.unwrap_or_default(), offset));
            } else {
                outline.rules.push(offset..text.len());
            }
        }
        match byte {
            b'"' => {
                while let Some((end, byte @ (b'\\' | b'"'))) =
                    bytes.find(|&(_, byte)| byte == b'\\' || byte == b'"')
                {
                    if let Some(namespace) =
                        namespace(&text[..offset]).filter(|own| byte == b'"' && *own != "Box")
                    {
                        outline.tools.push((namespace, &text[offset + 1..end], offset));
                    }
                    if byte == b'"' || bytes.next().is_none() {
                        break;
                    }
                }
            }
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.saturating_sub(1),
            b'&' | b'|' | b'!' | b'+' | b'-' | b'*' | b'.' => operators += 1,
            b'a'..=b'z' if PREFIXES.iter().any(|word| text[offset..].starts_with(word)) => operators += 1,
            b';' if depth == 0 => {
                (operators, in_statement) = (0, false);
                outline.rules.last_mut().into_iter().for_each(|rule| rule.end = rule.end.min(offset + 1));
            }
            _ => {}
        }
        if depth > MAX_NESTING || operators > MAX_OPERATORS {
            return Err(file.error(
                offset,
                format!(
                    "the rule is past the limit of {MAX_NESTING} levels of nesting or \
                     {MAX_OPERATORS} operators"
                ),
                "split it into several rules",
            ));
        }
    }
    Ok(outline)
}
