//! The report's HTML. It has no script, and whatever comes from the records goes in through [`Text`].

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

use jiff::SignedDuration;

use super::{LANES, Report, Row, Run};
use crate::denial::Witness;
use crate::text::printable;

const MAX_LISTED: usize = 300;
const MAX_DEPTH: usize = 40;
/// Into how many steps a run's time is divided.
const STEPS: i64 = 160;
const COLUMNS: [&[&str]; 4] =
    [&["Read", "Written", "Moved", "Deleted"], &["Started"], &["Requests", "Connections"], &["Calls"]];

struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        printable(self.0).chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            c => f.write_char(c),
        })
    }
}

fn each<T>(items: impl IntoIterator<Item = T>, write: impl FnMut(T) -> String) -> String {
    items.into_iter().map(write).collect()
}

fn section(name: &str, remark: &str, body: &str) -> String {
    let body = if body.is_empty() { "<p class=dim>None.</p>" } else { body };
    format!("<section id={}><h2>{name} <small>{remark}</small></h2>{body}</section>\n", name.to_lowercase())
}

fn part_of(shown: usize, all: usize, which: &str) -> String {
    if shown < all { format!("{which} {shown} of {all}") } else { String::new() }
}

impl Report {
    pub(super) fn page(mut self, title: &str) -> String {
        let denial_count = self.totals.iter().map(|[_, denied]| *denied).sum::<u64>();
        let (listed, mut rows) =
            (self.rows[1].len(), Vec::from_iter(std::mem::take(&mut self.rows).into_iter().flatten()));
        let remark = part_of(rows.len(), self.row_count, "the last");
        let denials = each((rows.len() - listed..rows.len()).rev(), |index| self.denial(&mut rows, index));
        rows.sort_by(|a, b| (&a.run, a.time, a.id).cmp(&(&b.run, b.time, b.id)));
        let tiles = each(LANES.iter().zip(&self.tables), |(name, table)| {
            format!("<a href=#{}><b>{}</b>{name}</a>", name.to_lowercase(), table.len())
        });
        let runs = part_of(self.runs.len(), self.run_count, "runs: the last");
        let damage = if self.damaged > 0 {
            format!("<p class=deny>{} damaged lines are left out.</p>", self.damaged)
        } else {
            String::new()
        };
        let trees = each(&self.runs, |run| {
            let rest = if run.unlisted > 0 {
                format!("<p class=dim>And {} more.</p>", run.unlisted)
            } else {
                String::new()
            };
            format!("<h3>{}</h3>{}{rest}", Text(&run.id), run.tree(&run.roots, 0))
        });
        let sections = [
            section("Activity", &runs, &each(&self.runs, Run::strip)),
            section(
                "Denials",
                &if listed == super::MAX_DENIALS {
                    format!("the last {listed}")
                } else {
                    "newest first".into()
                },
                &denials,
            ),
            section("Processes", &runs, &trees),
            section("Timeline", &format!("UTC {remark}"), &timeline(&rows)),
            each(0..LANES.len(), |lane| self.table(lane)),
        ];
        format!(
            "<!DOCTYPE html>\n<html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\n\
             <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>box report: {title}</title><style>{}</style>\n<header><h1>box report <small>{title}</small></h1>{damage}\
             <nav><a href=#denials class={}><b>{denial_count}</b>Denials</a>{tiles}</nav></header>\n<main>{}</main></html>",
            include_str!("page.css"),
            if denial_count > 0 { "deny" } else { "calm" },
            sections.concat(),
            title = Text(title),
        )
    }

    fn denial(&mut self, rows: &mut Vec<Row>, index: usize) -> String {
        let causes = each(std::mem::take(&mut rows[index].because), |witness| {
            let (id, time) = (self.row_of(&witness, rows), witness.time.strftime("%F %T"));
            format!(
                "<li><a href=#e{id}>after {} <code>{}</code></a> <span class=dim>{time}</span>",
                Text(&witness.event),
                Text(&witness.subject)
            )
        });
        let Row { id, time, action, subject, rule, reason, .. } = &rows[index];
        let reason = reason.as_deref().unwrap_or_default();
        let reason = reason
            .split_once(&format!("{rule}]"))
            .map_or(reason, |(_, rest)| rest.trim_start_matches([':', '.', ' ']));
        format!(
            "<article id=d{id}><p><b class=deny>{}</b> {} <code>{}</code> <a href=#e{id} class=dim>{}</a><p>{}<ul>{causes}</ul></article>\n",
            Text(rule),
            Text(action),
            Text(subject),
            time.strftime("%F %T"),
            Text(reason),
        )
    }

    /// The timeline's row for a past event. One that it does not have is added.
    fn row_of(&mut self, Witness { time, event, subject, run }: &Witness, rows: &mut Vec<Row>) -> usize {
        let (action, run) =
            (event.rsplit_once("::").map_or(&**event, |(own, _)| own), run.clone().unwrap_or_default());
        // A record is written just after the event that it is about.
        let is_it = |row: &&Row| {
            row.subject == *subject
                && row.action == action
                && row.run == run
                && time.duration_until(row.time) < SignedDuration::from_millis(50)
        };
        rows.iter()
            .filter(is_it)
            .min_by_key(|row| time.duration_until(row.time).abs())
            .map(|row| row.id)
            .unwrap_or_else(|| {
                self.row_count += 1;
                rows.push(Row {
                    id: self.row_count,
                    time: *time,
                    run,
                    action: action.into(),
                    subject: subject.clone(),
                    ..Row::default()
                });
                self.row_count
            })
    }

    /// What was denied comes first, and then what was used most.
    fn table(&self, lane: usize) -> String {
        let mut entries: Vec<_> = self.tables[lane]
            .iter()
            .map(|(name, counts)| (std::cmp::Reverse((counts[4], counts.iter().sum::<u64>())), name, counts))
            .collect();
        if entries.len() > MAX_LISTED {
            entries.select_nth_unstable(MAX_LISTED);
            entries.truncate(MAX_LISTED);
        }
        entries.sort();
        let cell = |count: &u64| if *count == 0 { "<td>".into() } else { format!("<td class=n>{count}") };
        let body = each(&entries, |(_, name, counts)| {
            let (class, permits) =
                (if counts[4] > 0 { " class=deny" } else { "" }, &counts[..COLUMNS[lane].len()]);
            format!(
                "<tr{class}><td class=wide><code>{}</code>{}\n",
                Text(name),
                each(permits.iter().chain([&counts[4]]), cell)
            )
        });
        let head = each(COLUMNS[lane].iter().chain(&["Denied"]), |name| format!("<th class=n>{name}"));
        let table = if body.is_empty() { body } else { format!("<table><tr><th>{head}\n{body}</table>") };
        section(LANES[lane], &part_of(entries.len(), self.tables[lane].len(), "the first"), &table)
    }
}

fn timeline(rows: &[Row]) -> String {
    let row = |Row { id, time, action, subject, rule, reason, more, .. }: &Row| {
        let (class, rule) = match reason {
            Some(_) => (" class=deny", format!("<a href=#d{id}>denied: {}</a>", Text(rule))),
            None => ("", Text(rule).to_string()),
        };
        let more = if *more > 0 {
            format!(" <span class=dim>and {more} more on files</span>")
        } else {
            String::new()
        };
        let time = time.strftime("%T%.3f");
        format!(
            "<tr id=e{id}{class}><td class=dim>{time}<td>{}<td class=wide><code>{}</code>{more}<td>{rule}\n",
            Text(action),
            Text(subject)
        )
    };
    each(rows.chunk_by(|a, b| a.run == b.run), |own| {
        format!("<h3>{}</h3><table>{}</table>", Text(&own[0].run), each(own, row))
    })
}

impl Run {
    /// When each kind of action took place.
    fn strip(&self) -> String {
        let times = || self.marks.iter().map(|(time, ..)| *time);
        let Some((start, end)) = times().min().zip(times().max()) else { return String::new() };
        let mut lanes = LANES.map(|_| BTreeMap::<i64, bool>::new());
        for &(time, lane, denied) in &self.marks {
            *lanes[usize::from(lane)].entry((time - start) * STEPS / (end - start + 1)).or_default() |=
                denied;
        }
        let lanes = each(LANES.iter().zip(lanes), |(name, marks)| {
            let marks = each(marks, |(step, denied)| {
                format!("<rect x={step} width=.8 height=1 class={} />", if denied { "deny" } else { "calm" })
            });
            format!(
                "<span class=dim>{name}</span><svg viewBox='0 0 {STEPS} 1' preserveAspectRatio=none role=img aria-label={name}>{marks}</svg>"
            )
        });
        let ending = self.status.map_or("no exit status".into(), |status| format!("exit status {status}"));
        format!(
            "<h3>{} <small>{:.1} s, {ending}</small></h3><div class=strip>{lanes}</div>",
            Text(&self.id),
            (end - start) as f64 / 1e3
        )
    }

    fn tree(&self, launches: &[usize], depth: usize) -> String {
        let items = each(launches.iter().map(|&index| &self.launches[index]), |launch| {
            let (class, note) = if launch.denied { (" class=deny", " denied") } else { ("", "") };
            format!(
                "<li{class}><code>{}</code>{note}{}\n",
                Text(&launch.command),
                self.tree(&launch.children, depth + 1)
            )
        });
        if items.is_empty() || depth > MAX_DEPTH { items } else { format!("<ul class=tree>{items}</ul>") }
    }
}
