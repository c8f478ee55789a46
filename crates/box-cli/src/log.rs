//! `box log`: the decisions in a box's records, run by run. It needs no supervisor.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use box_core::records::files::{Part, parts};
use box_core::records::{FORMAT, verify};
use box_core::text::printable;
use serde::Deserialize;

use crate::arguments::LogOptions;
use crate::error::{During, Error, say};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
struct Record<'a> {
    v: u32,
    time: &'a str,
    run: &'a str,
    kind: &'a str,
    #[serde(default)]
    action: &'a str,
    #[serde(default)]
    verdict: &'a str,
    #[serde(default, borrow)]
    subject: Cow<'a, str>,
    #[serde(default, borrow)]
    rule: Cow<'a, str>,
    count: Option<u64>,
    enforced: Option<bool>,
    answer: Option<&'a str>,
    #[serde(default, borrow)]
    reason: Cow<'a, str>,
}

/// How far one run's file has been read.
#[derive(Default)]
struct Position {
    offset: u64,
    line: u64,
    ended: bool,
}

pub fn print(directory: &Path, options: &LogOptions) -> Result<(), Error> {
    match print_all(directory, options) {
        Err(Error::Io { source, .. }) if source.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub fn selected(directory: &Path, options: &LogOptions) -> Result<Vec<Part>, Error> {
    let mut parts = parts(directory).during(directory.display())?;
    parts.retain(|part| options.run.as_ref().is_none_or(|run| *run == part.run));
    options.run.clone().filter(|_| parts.is_empty()).map_or(Ok(parts), |run| Err(Error::NoRun(run)))
}

pub fn verify(directory: &Path, options: &LogOptions) -> Result<u8, Error> {
    let mut broken = false;
    for run in selected(directory, options)?.chunk_by(|a, b| a.run == b.run) {
        let verify::Verdict { lines, hash, fault, doubts } =
            verify::verify(directory, run).during(directory.display())?;
        let (run, intact) = (&run[0].run, fault.is_none());
        broken |= !intact;
        let text = match fault {
            _ if options.format.json => {
                serde_json::json!({ "run": run, "intact": intact, "lines": lines, "hash": hash, "fault": fault, "doubts": doubts }).to_string()
            }
            Some(fault) => printable(&format!("{run}  BROKEN  {fault}")).into(),
            None => printable(&format!("{run}  intact  {lines} lines, ending in {}", [&[&*hash], &doubts[..]].concat().join("; "))).into(),
        };
        crate::output::print(&text)?;
    }
    Ok(broken.into())
}

/// Reads on from where it has got to.
pub struct Follower {
    directory: PathBuf,
    options: LogOptions,
    runs: BTreeMap<Part, Position>,
    damage: Option<Error>,
}

impl Follower {
    /// It begins with the latest run's last part.
    pub fn latest(directory: PathBuf) -> Result<Self, Error> {
        let earlier = selected(&directory, &LogOptions::default())?
            .into_iter()
            .rev()
            .skip(1)
            .filter(|part| !part.is_live());
        let runs = earlier.map(|part| (part, Position { ended: true, ..Position::default() })).collect();
        Ok(Self { directory, options: LogOptions::default(), runs, damage: None })
    }

    /// Visits each decision in a form that fits a narrow screen.
    pub fn read(&mut self, mut visit: impl FnMut(String)) -> Result<(), Error> {
        let mut text = Vec::new();
        self.write(&mut text)?;
        for line in String::from_utf8_lossy(&text).lines() {
            let [time, _run, rest] = line.splitn(3, "  ").collect::<Vec<_>>()[..] else { continue };
            // A launch is recorded under both of its actions.
            if rest.split_whitespace().nth(1) != Some("shell:exec") {
                visit(format!("{}  {rest}", time.rsplit('T').next().unwrap_or(time).trim_end_matches('Z')));
            }
        }
        Ok(())
    }

    fn write(&mut self, out: &mut impl Write) -> Result<(), Error> {
        let present = selected(&self.directory, &self.options)?;
        self.runs.retain(|part, _| present.binary_search(part).is_ok());
        present.into_iter().for_each(|part| _ = self.runs.entry(part).or_default());
        for (Part { path, .. }, position) in self.runs.iter_mut().filter(|(_, position)| !position.ended) {
            print_run(path, position, &self.options, out, &mut self.damage).during(path.display())?;
        }
        out.flush().during("cannot write the log")
    }
}

fn print_all(directory: &Path, options: &LogOptions) -> Result<(), Error> {
    let mut out = BufWriter::new(io::stdout().lock());
    let mut follower = Follower {
        directory: directory.into(),
        options: options.clone(),
        runs: BTreeMap::new(),
        damage: None,
    };
    loop {
        follower.write(&mut out)?;
        match follower.damage.take() {
            damage if !options.follow => return damage.map_or(Ok(()), Err),
            damage => damage.iter().for_each(|damage| say(format_args!("error: {damage}"))),
        }
        std::thread::sleep(FOLLOW_INTERVAL);
    }
}

/// A damaged line does not hide the others. The first is left in `damage`.
fn print_run(
    path: &Path,
    position: &mut Position,
    options: &LogOptions,
    out: &mut impl Write,
    damage: &mut Option<Error>,
) -> io::Result<()> {
    let mut file = match File::open(path) {
        // It has just been rotated away.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => BufReader::new(file?),
    };
    file.seek(SeekFrom::Start(position.offset))?;
    let mut line = Vec::new();
    loop {
        line.clear();
        file.read_until(b'\n', &mut line)?;
        // A line that is still being written is left for the next pass.
        if !line.ends_with(b"\n") {
            return Ok(());
        }
        position.offset += line.len() as u64;
        position.line += 1;
        let Some(record) = serde_json::from_slice::<Record>(&line).ok().filter(|record| record.v <= FORMAT)
        else {
            damage.get_or_insert(Error::BadRecord { path: path.to_owned(), line: position.line });
            continue;
        };
        position.ended = record.kind == "end";
        if record.verdict.is_empty() || (options.denied && record.verdict != "deny") {
            continue;
        }
        if options.format.json {
            out.write_all(&line)?;
            continue;
        }
        let Record { time, run, action, verdict, .. } = record;
        let time = time.split(['.', 'Z']).next().unwrap_or(time);
        let remark = match (record.count, record.answer) {
            (Some(count), _) => format!(" ({count} more times)"),
            (_, Some(answer)) => format!(" ({answer}: {})", record.reason),
            _ if record.enforced == Some(false) => " (not enforced)".into(),
            _ => String::new(),
        };
        let text = format!(
            "{time}Z  {run}  {verdict:<6}  {action:<12}  {}  [{}]{remark}",
            record.subject, record.rule
        );
        writeln!(out, "{}", printable(&text))?;
    }
}
