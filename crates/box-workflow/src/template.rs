//! Text with `{{names}}` in it. It is split once, so nothing that is filled in is ever looked at.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    Input(String),
    Previous,
    Output(String),
    Artifact(String),
}

enum Part {
    Text(String),
    Name(Name),
}

pub(crate) struct Template {
    /// Its offset in the file.
    pub at: usize,
    parts: Vec<Part>,
}

pub(crate) fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || "_-./".contains(c)
}

impl Name {
    /// The name that follows a `{{`, and what follows its `}}`.
    fn take(text: &str) -> Option<(Self, &str)> {
        let text = text.trim_start_matches(' ');
        let (word, rest) = text.split_at(text.find(|c| !is_name_character(c)).filter(|&end| end > 0)?);
        let rest = rest.trim_start_matches(' ').strip_prefix("}}")?;
        let name = match (word.strip_prefix("artifacts."), word.strip_suffix(".output")) {
            (Some(artifact), _) => Self::Artifact(artifact.into()),
            (_, Some("previous")) => Self::Previous,
            (_, Some(id)) => Self::Output(id.into()),
            _ => Self::Input(word.into()),
        };
        Some((name, rest))
    }
}

impl Template {
    /// Braces around anything but a name, as in `style={{color: red}}`, are text.
    pub fn new(mut text: &str, at: usize) -> Self {
        let (mut parts, mut from) = (Vec::new(), 0);
        while let Some(open) = text[from..].find("{{").map(|found| from + found) {
            from = open + 1;
            if let Some((name, rest)) = Name::take(&text[open + 2..]) {
                parts.extend([Part::Text(text[..open].into()), Part::Name(name)]);
                (text, from) = (rest, 0);
            }
        }
        parts.push(Part::Text(text.into()));
        Self { at, parts }
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.parts.iter().filter_map(|part| match part {
            Part::Name(name) => Some(name),
            Part::Text(_) => None,
        })
    }

    /// `None` if it would be longer than `limit`.
    pub fn fill<'a>(&'a self, limit: usize, value: impl Fn(&Name) -> &'a str) -> Option<String> {
        let pieces = self.parts.iter().map(|part| match part {
            Part::Text(text) => text.as_str(),
            Part::Name(name) => value(name),
        });
        (pieces.clone().map(str::len).sum::<usize>() <= limit).then(|| pieces.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_in_braces_is_filled_in_and_only_once() {
        for (text, filled) in [
            ("{{a}} {{ b.output }}", "{{a}} {{a}}"),
            ("é{{{x}}}é", "é{{{a}}}é"),
            ("style={{color: red}} {{}} {{x", "style={{color: red}} {{}} {{x"),
        ] {
            assert_eq!(Template::new(text, 0).fill(99, |_| "{{a}}").unwrap(), filled);
        }
        assert_eq!(Template::new("{{a}}{{a}}", 0).fill(9, |_| "12345"), None);
    }
}
