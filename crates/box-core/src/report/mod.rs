//! A box's records as one page. However many there are, the page has a bounded part of them and totals of the rest.

mod page;

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::io;

use jiff::Timestamp;
use serde::Deserialize;

use crate::denial::Witness;
use crate::launch::Process;
use crate::protect::is_dependency_directory;
use crate::records::FORMAT;
use crate::records::files::Part;
use crate::text::clip;

const MAX_ROWS: usize = 2000;
const MAX_DENIALS: usize = 500;
const MAX_RUNS: usize = 20;
/// Of one run.
const MAX_LAUNCHES: usize = 1000;
/// Further changes to files in a row are only counted.
const MAX_STREAK: usize = 5;
const LANES: [&str; 4] = ["Files", "Programs", "Hosts", "Tools"];

#[derive(Deserialize)]
struct Line<'a> {
    v: u32,
    time: Timestamp,
    kind: &'a str,
    #[serde(default, borrow)]
    action: Cow<'a, str>,
    #[serde(default, borrow)]
    subject: Cow<'a, str>,
    #[serde(default)]
    verdict: &'a str,
    #[serde(default, borrow)]
    rule: Cow<'a, str>,
    #[serde(default, borrow)]
    reason: Cow<'a, str>,
    #[serde(default)]
    because: Vec<Witness>,
    enforced: Option<bool>,
    count: Option<u64>,
    process: Option<Process>,
    status: Option<i32>,
}

#[derive(Default)]
struct Row {
    id: usize,
    time: Timestamp,
    run: String,
    action: String,
    subject: String,
    rule: String,
    /// Only a denial has one.
    reason: Option<String>,
    because: Vec<Witness>,
    /// How many changes to files follow it.
    more: usize,
}

struct Launch {
    command: String,
    denied: bool,
    children: Vec<usize>,
}

#[derive(Default)]
struct Run {
    id: String,
    status: Option<i32>,
    /// Milliseconds, lane, and whether it was denied.
    marks: Vec<(i64, u8, bool)>,
    launches: Vec<Launch>,
    roots: Vec<usize>,
    unlisted: usize,
    /// The latest launch of each process.
    processes: HashMap<i32, (Process, usize)>,
}

/// For a file: reads, writes, moves and deletions. For the others only the first is used. Denials come last.
type Counts = [u64; 5];

#[derive(Default)]
struct Report {
    runs: VecDeque<Run>,
    run_count: usize,
    /// Permits, and denials.
    rows: [VecDeque<Row>; 2],
    row_count: usize,
    streak: usize,
    /// For each lane: how many were permitted and denied.
    totals: [[u64; 2]; 4],
    tables: [HashMap<String, Counts>; 4],
    damaged: usize,
}

/// `parts` are in order.
pub fn html(parts: &[Part], title: &str) -> io::Result<String> {
    let mut report = Report::default();
    for parts in parts.chunk_by(|a, b| a.run == b.run) {
        let mut run = Run { id: parts[0].run.clone(), ..Run::default() };
        for part in parts {
            part.each_line(|text| match serde_json::from_slice::<Line>(text) {
                Ok(line) if line.v <= FORMAT => report.take(&mut run, line),
                _ => report.damaged += 1,
            })?;
        }
        (report.run_count, report.streak) = (report.run_count + 1, 0);
        report.runs.push_back(run);
        report.runs.drain(..report.runs.len().saturating_sub(MAX_RUNS));
    }
    Ok(report.page(title))
}

/// What is in a repository or a directory of dependencies is counted together.
fn group(path: &str) -> &str {
    let mut end = 0;
    let is_bulk = |name: &&str| {
        end += name.len();
        name.strip_suffix('/').is_some_and(|name| name == ".git" || is_dependency_directory(name.as_bytes()))
    };
    path.split_inclusive('/').find(is_bulk);
    &path[..end]
}

impl Report {
    fn take(&mut self, run: &mut Run, line: Line) {
        run.status = run.status.or(line.status);
        let denied = line.verdict == "deny";
        let host = || line.subject.split('/').next().unwrap_or_default();
        let (lane, key, column) = match &*line.action {
            _ if line.verdict.is_empty() => return,
            _ if line.kind == "control" => return self.add_row(run, line, false),
            // A launch is recorded under both of its actions.
            "shell:exec" => return,
            "shell:spawn" => (1, line.subject.split(' ').next().unwrap_or_default(), 0),
            "fs:read" => (0, group(&line.subject), 0),
            "fs:write" => (0, group(&line.subject), 1),
            "fs:move" => (0, group(&line.subject), 2),
            "fs:delete" => (0, group(&line.subject), 3),
            "net:connect" => (2, host(), 1),
            "http:request" | "websocket:connect" => (2, host(), 0),
            "mcp:call" => (3, &*line.subject, 0),
            // The same goes for a tool that has an action of its own, unless that refuses it.
            _ if !denied => return,
            tool => (3, tool, 0),
        };
        let (count, table) = (line.count.unwrap_or(1), &mut self.tables[lane]);
        let counts =
            if let Some(counts) = table.get_mut(key) { counts } else { table.entry(key.into()).or_default() };
        counts[if denied { 4 } else { column }] += count;
        self.totals[lane][usize::from(denied)] += count;
        if line.kind != "decision" || (line.action == "net:connect" && !denied && counts[1] > 1) {
            return;
        }
        run.marks.push((line.time.as_millisecond(), lane as u8, denied));
        if lane == 1 {
            run.add_launch(&line, denied);
        }
        self.streak = if lane == 0 && !denied { self.streak + 1 } else { 0 };
        match self.rows[0].back_mut() {
            Some(last) if self.streak > MAX_STREAK => last.more += 1,
            _ => self.add_row(run, line, denied),
        }
    }

    fn add_row(&mut self, run: &Run, line: Line, denied: bool) {
        let rows = &mut self.rows[usize::from(denied)];
        rows.drain(..(rows.len() + 1).saturating_sub(if denied { MAX_DENIALS } else { MAX_ROWS }));
        self.row_count += 1;
        let unenforced = if line.enforced == Some(false) { " It was not enforced." } else { "" };
        rows.push_back(Row {
            id: self.row_count,
            time: line.time,
            run: run.id.clone(),
            rule: if line.kind == "control" && !line.reason.is_empty() {
                format!("{}: {}", line.verdict, line.reason)
            } else {
                line.rule.into()
            },
            action: line.action.into(),
            subject: clip(&line.subject, 1024).into(),
            reason: denied.then(|| format!("{}{unenforced}", line.reason)),
            because: line.because,
            more: 0,
        });
    }
}

impl Run {
    fn add_launch(&mut self, line: &Line, denied: bool) {
        let index = self.launches.len();
        if index == MAX_LAUNCHES {
            self.unlisted += 1;
            return;
        }
        // A program that replaces another in its process descends from that.
        let above = line.process.and_then(|own| {
            let replaced = self.processes.get(&own.pid).filter(|(earlier, _)| *earlier == own);
            replaced.or_else(|| self.processes.get(&own.parent?)).map(|(_, index)| *index)
        });
        above.map_or(&mut self.roots, |above| &mut self.launches[above].children).push(index);
        self.launches.push(Launch { command: clip(&line.subject, 300).into(), denied, children: Vec::new() });
        self.processes.extend(line.process.filter(|_| !denied).map(|own| (own.pid, (own, index))));
    }
}
