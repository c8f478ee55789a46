//! Where each rule starts in a policy's text, which Dogwood does not expose.

use crate::{LoadError, SourceFile};

/// Dogwood and Cedar recurse once for each level and for each operator in a chain.
const MAX_NESTING: usize = 64;
const MAX_OPERATORS: usize = 2000;

/// The offset of each rule. Refuses a text that would overflow the parser's stack.
pub(super) fn rule_offsets(file: &SourceFile) -> Result<Vec<usize>, LoadError> {
    let text = &file.text;
    let mut offsets = Vec::new();
    let (mut depth, mut operators, mut in_statement) = (0usize, 0, false);
    let mut bytes = text.bytes().enumerate();
    while let Some((offset, byte)) = bytes.next() {
        if byte == b'/' && text[offset..].starts_with("//") {
            bytes.find(|&(_, byte)| byte == b'\n');
            continue;
        }
        if !in_statement && byte.is_ascii_graphic() {
            in_statement = true;
            if !text[offset..].starts_with("def") {
                offsets.push(offset);
            }
        }
        match byte {
            b'"' => {
                while let Some((_, byte @ (b'\\' | b'"'))) =
                    bytes.find(|&(_, byte)| byte == b'\\' || byte == b'"')
                {
                    if byte == b'"' || bytes.next().is_none() {
                        break;
                    }
                }
            }
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.saturating_sub(1),
            b'&' | b'|' | b'!' | b'+' | b'-' | b'*' | b'.' => operators += 1,
            b';' if depth == 0 => (operators, in_statement) = (0, false),
            _ => {}
        }
        if depth > MAX_NESTING || operators > MAX_OPERATORS {
            return Err(file.error(
                offset,
                format!(
                    "the rule is past the limit of {MAX_NESTING} levels of nesting or \
                     {MAX_OPERATORS} operator characters"
                ),
                "split it into several rules",
            ));
        }
    }
    Ok(offsets)
}
