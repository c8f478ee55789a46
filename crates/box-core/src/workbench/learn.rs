//! From denials to the least that would permit them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Error;
use crate::config::Config;
use crate::event::{Action, Fields, Value};
use crate::launch::is_standard_utility;
use crate::paths::{credential_stores, expand, is_system, spell, too_broad, within};
use crate::records::files::Part;
use crate::records::read::{Only, acts_of};
use crate::text::printable;

/// So many names in one directory stand for all of it.
const ENOUGH: usize = 3;
/// With more subcommands than this, they are not what tells a program's uses apart.
const MAX_SUBCOMMANDS: usize = 8;

/// The denials that a permit lifts.
const WANTING: [&str; 3] = ["default-deny", "read_only", crate::approvals::UNMATCHED];

type Texts = BTreeSet<String>;

/// As a Cedar string.
pub(crate) fn quoted(text: &str) -> String {
    format!("\"{}\"", text.escape_debug())
}

/// A test for everything whose field starts with `start`.
pub(crate) fn beginning(field: &str, start: &str) -> String {
    format!("context.input.{field} like \"{}*\"", start.escape_debug().to_string().replace('*', "\\*"))
}

fn one_of<'a>(field: &str, texts: impl IntoIterator<Item = &'a String>) -> String {
    match &texts.into_iter().map(|text| quoted(text)).collect::<Vec<_>>()[..] {
        [only] => format!("context.input.{field} == {only}"),
        all => format!("[{}].contains(context.input.{field})", all.join(", ")),
    }
}

/// The same, for a field that not every request has.
fn has_one_of(field: &str, texts: &Texts) -> String {
    format!("context.input has {field} && {}", one_of(field, texts))
}

pub(crate) fn rule(effect: &str, actions: &[Action], test: &str) -> String {
    let name = |(namespace, id): (&str, &str)| format!("{namespace}::Action::{}", quoted(id));
    let scope = match &actions.iter().map(|action| name(action.qualified())).collect::<Vec<_>>()[..] {
        [only] => format!("action == {only}"),
        all => format!("action in [{}]", all.join(", ")),
    };
    format!("{effect} (principal, {scope}, resource)\nwhen {{ {test} }};")
}

/// A test for this request's target and no other, which fits every action of its family.
pub(super) fn exactly(action: Action, input: &Fields) -> Option<String> {
    let test =
        |field: &str| Some(format!("context.input.{field} == {}", quoted(input.get(field)?.as_str()?)));
    let optional = |field: &str| Some(format!("context.input has {field} && {}", test(field)?));
    let tests = match action {
        Action::Tool(_) => return None,
        Action::ShellExec | Action::ShellSpawn => [test("program"), optional("subcommand")],
        Action::McpCall => [test("server"), optional("tool").or(test("method"))],
        _ if action.is_file() => [test("path"), None],
        _ => [test("host"), optional("path")],
    };
    Some(tests.into_iter().flatten().collect::<Vec<_>>().join(" && "))
}

/// The change that would permit a request that only lacks a permit.
pub(super) fn grant(action: Action, input: &Fields, denied_by: &str, home: &Path) -> Option<String> {
    let text = |name| input.get(name)?.as_str();
    match action {
        _ if !(WANTING.contains(&denied_by)
            || ["invisible", crate::dev::SECRETS_RULE].contains(&denied_by)) =>
        {
            None
        }
        _ if action.is_file() => {
            let path = expand(text("path")?, home, home);
            let list = if action == Action::FsRead { "read" } else { "write" };
            (!too_broad(&path, home)).then(|| {
                format!(
                    "add {} to `filesystem.{list}` in box.toml, or pass --{list} {}",
                    quoted(&spell(&path, home)),
                    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default()
                )
            })
        }
        Action::NetConnect | Action::HttpRequest | Action::WebSocketConnect => {
            let host = text("host")?;
            Some(format!(
                "add {} to `[network] allow` in box.toml, or pass --allow-host {host}",
                quoted(host)
            ))
        }
        _ => {
            let action = if action == Action::ShellExec { Action::ShellSpawn } else { action };
            Some(format!(
                "add this to the policy: {}",
                rule("permit", &[action], &exactly(action, input)?).replace('\n', " ")
            ))
        }
    }
}

#[derive(Default)]
struct Site {
    connect: bool,
    /// Whether its requests were seen, which they are not after a refused connection.
    seen: bool,
    methods: Texts,
    paths: Texts,
}

#[derive(Default)]
struct Wants {
    reads: BTreeSet<PathBuf>,
    changes: BTreeMap<&'static str, BTreeSet<PathBuf>>,
    sites: BTreeMap<(String, i64), Site>,
    utilities: Texts,
    /// By path, each with its subcommands.
    programs: BTreeMap<String, BTreeSet<Option<String>>>,
    /// By server: tools, and other methods.
    servers: BTreeMap<String, (Texts, Texts)>,
}

/// Permits for what these parts of a run were denied for want of one. Empty if there is nothing to say.
pub fn learn(parts: &[Part], config: &Config) -> Result<String, Error> {
    // By sandbox. And what was denied on purpose, by rule: how often, and one example.
    let (mut wants, mut kept, home) =
        (BTreeMap::<String, Wants>::new(), BTreeMap::<String, (usize, String)>::new(), &config.home.real);
    let stores: Vec<_> = credential_stores(home).map(|(_, real)| real).collect();
    acts_of(parts, &Only::Denials, |act| {
        let Some(refusal) = act.refusal.filter(|_| act.request.action != Action::ShellExec) else { return };
        let (action, input) = (act.request.action, &act.request.input);
        let path = input
            .get("path")
            .and_then(Value::as_str)
            .filter(|_| action.is_file())
            .map(|path| expand(path, home, home));
        let secret = path.as_ref().is_some_and(|path| stores.iter().any(|store| within(path, store)));
        if secret || !WANTING.contains(&&*act.rule) {
            kept.entry(if secret { "a credential store".into() } else { format!("`{}`", act.rule) })
                .or_insert((0, act.subject))
                .0 += 1;
        } else {
            let source = input.get("source").and_then(Value::as_str).unwrap_or_default();
            wants.entry(source.into()).or_default().add(action, input, path, refusal.enforced);
        }
    })?;
    let is_safe = |tree: &Path| !too_broad(tree, home) && !stores.iter().any(|store| within(store, tree));
    let kept = kept.iter().map(|(by, (count, example))| {
        format!("// Left denied by {by}: {} ({count} in all).", printable(example))
    });
    let of_source = |(source, wants): (&String, &Wants)| {
        let own = format!("resource)\nwhen {{ context.input.source == {} }}\n", quoted(source));
        wants
            .files(home, &is_safe)
            .into_iter()
            .chain(wants.others())
            .map(move |rule| rule.replacen("resource)\n", &own, 1))
    };
    let text: Vec<_> = wants.iter().flat_map(of_source).chain(kept).collect();
    Ok(text.join("\n\n"))
}

/// The trees that stand for some of `paths`, and the rest of them.
fn generalise(paths: &BTreeSet<PathBuf>, is_safe: &dyn Fn(&Path) -> bool) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let mut children = BTreeMap::<&Path, BTreeSet<&Path>>::new();
    for path in paths.iter().flat_map(|path| path.ancestors()) {
        if let Some(parent) = path.parent() {
            children.entry(parent).or_default().insert(path);
        }
    }
    let whole = children.iter().filter(|(tree, children)| children.len() >= ENOUGH && is_safe(tree));
    let mut trees: Vec<_> = whole.map(|(tree, _)| tree.to_path_buf()).collect();
    trees.dedup_by(|inner, outer| within(inner, outer));
    let covered = |path: &&PathBuf| {
        path.ancestors().skip(1).any(|above| trees.binary_search_by(|tree| tree.as_path().cmp(above)).is_ok())
    };
    let rest = paths.iter().filter(|path| !covered(path)).cloned().collect();
    (trees, rest)
}

impl Wants {
    fn add(&mut self, action: Action, input: &Fields, path: Option<PathBuf>, enforced: bool) {
        let optional = |name| input.get(name).and_then(Value::as_str).map(String::from);
        let text = |name| optional(name).unwrap_or_default();
        match (action, path) {
            (Action::FsRead, Some(path)) => self.reads.extend([path]),
            (_, Some(path)) => self.changes.entry(action.name()).or_default().extend([path]),
            (Action::ShellSpawn, _)
                if is_system(text("program_path").as_ref()) && is_standard_utility(&text("program")) =>
            {
                self.utilities.insert(text("program"));
            }
            (Action::ShellSpawn, _) => {
                self.programs.entry(text("program_path")).or_default().extend([optional("subcommand")])
            }
            (Action::McpCall, _) => {
                let (tools, methods) = self.servers.entry(text("server")).or_default();
                if input.get("tool").is_some() {
                    tools.insert(text("tool"))
                } else {
                    methods.insert(text("method"))
                };
            }
            _ => {
                let site = self
                    .sites
                    .entry((text("host"), input.get("port").and_then(Value::as_int).unwrap_or(0)))
                    .or_default();
                (site.connect, site.seen) = (
                    site.connect || action == Action::NetConnect,
                    site.seen || !enforced || action != Action::NetConnect,
                );
                site.methods.extend(optional("method"));
                site.paths.extend(optional("path"));
            }
        }
    }

    fn files(&self, home: &Path, is_safe: &dyn Fn(&Path) -> bool) -> Vec<String> {
        let mut by_test = BTreeMap::<String, Vec<Action>>::new();
        for action in Action::ALL.into_iter().filter(|action| action.is_file()) {
            let paths =
                if action == Action::FsRead { Some(&self.reads) } else { self.changes.get(action.name()) };
            let Some((trees, rest)) =
                paths.filter(|paths| !paths.is_empty()).map(|paths| generalise(paths, is_safe))
            else {
                continue;
            };
            let rest: Texts = rest.iter().map(|path| spell(path, home)).collect();
            let tests = trees.iter().map(|tree| beginning("path", &(spell(tree, home) + "/")));
            let tests: Vec<_> = tests.chain((!rest.is_empty()).then(|| one_of("path", &rest))).collect();
            by_test.entry(tests.join("\n    || ")).or_default().push(action);
        }
        by_test.iter().map(|(test, actions)| rule("permit", actions, test)).collect()
    }

    fn others(&self) -> Vec<String> {
        let mut rules = Vec::from_iter(
            (!self.utilities.is_empty())
                .then(|| rule("permit", &[Action::ShellExec], &one_of("program", &self.utilities))),
        );
        for (path, uses) in &self.programs {
            let is_word = |word: &String| word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
            let words: Option<Texts> = uses.iter().map(|word| word.clone().filter(is_word)).collect();
            let narrowed = words
                .filter(|words| words.len() <= MAX_SUBCOMMANDS)
                .map(|words| format!(" && {}", has_one_of("subcommand", &words)));
            let test = one_of("program_path", [path]) + &*narrowed.unwrap_or_default();
            rules.push(format!(
                "// This also permits whatever it starts.\n{}",
                rule("permit", &[Action::ShellSpawn], &test)
            ));
        }
        for ((host, port), site) in &self.sites {
            let place = format!("{} && context.input.port == {port}", one_of("host", [host]));
            if !site.seen {
                let all = rule("permit", &[Action::NetConnect, Action::HttpRequest], &place);
                rules.push(format!(
                    "// No request was seen. A `log_only` run would show which are needed.\n{all}"
                ));
                continue;
            }
            rules.extend(site.connect.then(|| rule("permit", &[Action::NetConnect], &place)));
            if let Some((first, last)) = site.paths.first().zip(site.paths.last()) {
                let shared = first.bytes().zip(last.bytes()).take_while(|(a, b)| a == b).count();
                let directory = first.as_bytes()[..shared]
                    .iter()
                    .rposition(|&byte| byte == b'/')
                    .map_or("", |end| &first[..=end]);
                let paths = if site.paths.len() < ENOUGH {
                    one_of("path", &site.paths)
                } else {
                    beginning("path", directory)
                };
                rules.push(rule(
                    "permit",
                    &[Action::HttpRequest],
                    &format!("{place}\n    && {} && {paths}", one_of("method", &site.methods)),
                ));
            }
        }
        for (server, (tools, methods)) in &self.servers {
            let tests = [
                (!tools.is_empty()).then(|| has_one_of("tool", tools)),
                (!methods.is_empty()).then(|| one_of("method", methods)),
            ];
            let tests = tests.into_iter().flatten().collect::<Vec<_>>().join(" || ");
            rules.push(rule(
                "permit",
                &[Action::McpCall],
                &format!("{}\n    && ({tests})", one_of("server", [server])),
            ));
        }
        rules
    }
}
