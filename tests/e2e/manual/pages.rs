//! Reads the pages, and checks what their prose refers to.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::Project;

pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

#[derive(Default)]
pub struct Page {
    name: String,
    /// All but the fenced blocks.
    prose: String,
    anchors: Vec<String>,
    /// Each with its name: `PAGE#ANCHOR`, and after the first under a heading, its number.
    pub blocks: Vec<(String, String)>,
}

impl Page {
    pub fn read(name: &str) -> Self {
        let text = fs::read_to_string(in_checkout(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        Self::parse(name, &text)
    }

    pub fn parse(name: &str, text: &str) -> Self {
        let (mut page, mut lines) = (Self { name: name.into(), ..Self::default() }, text.lines());
        let mut number = 0;
        while let Some(line) = lines.next() {
            if let Some(fence) = ["```", "~~~"].into_iter().find(|own| unquoted(line).starts_with(own)) {
                number += 1;
                let suffix = if number > 1 { format!(" {number}") } else { String::new() };
                let body = lines.by_ref().take_while(|own| !unquoted(own).starts_with(fence));
                let place = format!("{name}#{}{suffix}", page.anchors.last().map_or("", |own| own));
                page.blocks.push((place, body.flat_map(|own| [own, "\n"]).collect()));
                continue;
            }
            if let Some(title) = line.strip_prefix('#').and_then(|own| own.split_once(' ')) {
                let kept = |own: char| own.is_alphanumeric() || " -_".contains(own);
                page.anchors.push(title.1.to_lowercase().replace(|own| !kept(own), "").replace(' ', "-"));
                number = 0;
            }
            page.prose.extend([line, "\n"]);
        }
        page
    }

    pub fn all() -> Vec<Self> {
        let files = fs::read_dir(in_checkout("docs")).unwrap().map(|entry| entry.unwrap().file_name());
        let names = files.map(|file| format!("docs/{}", file.display())).filter(|own| own.ends_with(".md"));
        names.chain(["README.md".into()]).map(|name| Self::read(&name)).collect()
    }

    /// Where a link on this page leads, from the top of the checkout.
    fn follow(&self, link: &str) -> String {
        if link.is_empty() {
            return self.name.clone();
        }
        Path::new(&self.name).with_file_name(link).display().to_string()
    }
}

fn unquoted(line: &str) -> &str {
    line.trim_start_matches([' ', '>'])
}

fn inline_code(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

fn links(text: &str) -> impl Iterator<Item = &str> {
    text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0)
}

/// The words that follow `box`, or its image, up to `--` or the end of that command.
pub fn box_words(code: &str) -> Vec<&str> {
    let words = code.split_whitespace().skip_while(|word| *word != "box" && !word.starts_with("box:"));
    words.skip(1).take_while(|word| !["--", "|", "&&", "#"].contains(word)).collect()
}

#[test]
fn every_command_and_flag_in_the_prose_is_in_the_help() {
    let (project, mut helps) = (Project::empty(), HashMap::new());
    let mut help_of = |command: &[&str]| -> String {
        let ask = || project.run(&[command, &["--help"]].concat()).succeeds();
        helps.entry(command.join(" ")).or_insert_with(ask).clone()
    };
    let (mut wrong, mut flags) = (Vec::new(), 0);
    for page in Page::all() {
        for line in page.prose.lines() {
            assert!(line.matches('`').count() % 2 == 0, "{}: keep code on one line: {line}", page.name);
            // In a row about commands, a flag by itself is one of theirs.
            let mut of_row = String::new();
            for code in inline_code(line) {
                let (mut words, mut depth) = (box_words(code), 0);
                let mut help = help_of(&[]);
                while help.contains("\nCommands:")
                    && let Some(word) = words.get(depth).filter(|own| own.starts_with(char::is_lowercase))
                {
                    if !help.contains(&format!("\n  {word} ")) {
                        wrong.push(format!("{}: {code}", page.name));
                        break;
                    }
                    depth += 1;
                    help = help_of(&words[..depth]);
                }
                if line.starts_with("| `box ") && code.starts_with("--") {
                    (words, help) = (code.split(' ').collect(), of_row.clone());
                } else if !words.is_empty() {
                    of_row.push_str(&help);
                }
                for flag in words.iter().map(|word| word.trim_matches(['[', ']'])) {
                    if flag.starts_with('-') && flag != "--" {
                        flags += 1;
                        if !help.split([' ', ',', '\n']).any(|own| own == flag) {
                            wrong.push(format!("{}: {code}", page.name));
                        }
                    }
                }
            }
        }
    }
    assert_eq!(wrong, ["docs/strands.md: box profile"], "only Strands Box's own command may be absent");
    assert!(flags > 20, "only {flags} flags were found");
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut broken, mut count) = (Vec::new(), 0);
    for page in Page::all() {
        for link in links(&page.prose).filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = page.follow(file);
            let has_anchor = || Page::read(&target).anchors.iter().any(|own| own == anchor);
            if !(in_checkout(&target).exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", page.name));
            }
            count += 1;
        }
    }
    assert!(broken.is_empty() && count > 100, "of {count} links, these are broken: {broken:#?}");
}

#[test]
fn every_claim_of_the_threat_model_names_tests_that_exist() {
    let page = Page::read("docs/threat-model.md");
    let tables: Vec<_> = page.prose.split("| Claim | Tests |\n").skip(1).collect();
    assert!(!tables.is_empty());
    for row in tables.iter().flat_map(|table| table.lines().skip(1).take_while(|row| !row.is_empty())) {
        for group in row.rsplit('|').nth(1).unwrap().split(';') {
            let (Some(file), Some(_)) = (links(group).next(), inline_code(group).next()) else {
                panic!("expected a file and its tests in: {row}");
            };
            let source = fs::read_to_string(in_checkout(&page.follow(file))).unwrap();
            for test in inline_code(group) {
                assert!(source.contains(&format!("#[test]\nfn {test}()")), "{file} has no test {test}");
            }
        }
    }
}
