//! A recipe, read from Kiro's format.

use std::collections::BTreeSet;

use box_core::{LoadError, SourceFile};
use serde::Serialize;

use crate::document::{self, Field, Shape, Value};
use crate::template::{Template, is_name_character};

const MAX_STEPS: usize = 50;
const MAX_DEPTH: usize = 8;
const MAX_ITERATIONS: u32 = 1000;
/// Of a recipe's inputs, and of a step's artifacts.
const MAX_ENTRIES: usize = 100;
const MAX_NAME: usize = 100;
/// Kiro's keys that the agent's own command and settings take the place of.
const MEANINGLESS: [&str; 4] = ["captureOutput", "effortLevel", "injectOriginalUserRequest", "modelId"];

pub struct Recipe {
    pub file: SourceFile,
    pub description: String,
    pub inputs: Vec<Input>,
    pub notices: Vec<String>,
    /// A sequence with no id.
    pub(crate) root: Node,
}

#[derive(Clone, Serialize)]
pub struct Input {
    pub name: String,
    /// Its type or its purpose, for the person who is asked for it.
    pub hint: String,
}

pub(crate) struct Node {
    pub id: String,
    pub kind: Kind,
}

/// No list of nodes is empty.
pub(crate) enum Kind {
    Step(Step),
    Sequence(Vec<Node>, Option<Repeat>),
    Parallel(Vec<Node>, Join),
}

pub struct Step {
    pub agent: String,
    /// The offset of that in the file.
    pub agent_at: usize,
    pub(crate) prompt: Template,
    /// Each one's name and path.
    pub(crate) artifacts: Vec<(String, Template)>,
}

pub(crate) struct Repeat {
    pub rounds: u32,
    pub until: Option<String>,
    pub at_limit: AtLimit,
}

#[derive(Clone, Copy)]
pub(crate) enum AtLimit {
    Abort,
    Continue,
    Pause,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Join {
    All,
    AllSettled,
    Any,
}

impl Recipe {
    /// It is valid in all but its agents, which only a box knows.
    pub fn parse(file: SourceFile) -> Result<Self, LoadError> {
        let document = document::parse(&file)?;
        let mut reader = Reader { file: &file, ids: BTreeSet::new(), steps: 0, ignored: Vec::new() };
        let top = reader.table(&document, &["$schema", "name", "description", "inputs", "steps"])?;
        let input = |field: &Field| {
            let hint =
                if matches!(field.value.shape, Shape::Null) { "" } else { reader.text(&field.value)? };
            if field.key.contains('.') {
                return Err(file.error(
                    field.at,
                    "an input's name cannot have a dot in it",
                    "use `_` or `-`",
                ));
            }
            Ok(Input { name: field.key.clone(), hint: hint.into() })
        };
        let inputs = reader.entries(top.get("inputs"))?.iter().map(input).collect::<Result<_, _>>()?;
        top.get("name").map(|name| reader.text(name)).transpose()?;
        let description = top.get("description").map_or(Ok(""), |text| reader.text(text))?.trim().into();
        let root = Node { id: String::new(), kind: Kind::Sequence(reader.nodes(&top, "steps", 1)?, None) };
        let notice =
            |field: &&Field| format!("{}: `{}` has no meaning here", file.place(field.at), field.key);
        let notices = reader.ignored.iter().map(notice).collect();
        let recipe = Self { file, description, inputs, notices, root };
        crate::references::check(&recipe).map(|()| recipe)
    }

    /// Each with its id.
    pub fn steps(&self) -> impl Iterator<Item = (&str, &Step)> {
        self.root.family().into_iter().filter_map(|node| match &node.kind {
            Kind::Step(step) => Some((node.id.as_str(), step)),
            _ => None,
        })
    }
}

impl Step {
    pub fn has_artifacts(&self) -> bool {
        !self.artifacts.is_empty()
    }
}

impl Node {
    /// It, and every node below it.
    pub fn family(&self) -> Vec<&Self> {
        let children = match &self.kind {
            Kind::Step(_) => &[][..],
            Kind::Sequence(children, _) | Kind::Parallel(children, _) => children,
        };
        [self].into_iter().chain(children.iter().flat_map(Self::family)).collect()
    }
}

struct Table<'a> {
    file: &'a SourceFile,
    at: usize,
    fields: &'a [Field],
}

impl<'a> Table<'a> {
    fn new(file: &'a SourceFile, value: &'a Value) -> Result<Self, LoadError> {
        match &value.shape {
            Shape::Map(fields) => Ok(Self { file, at: value.at, fields }),
            _ => {
                Err(file.error(value.at, "expected keys and values", "see docs/workflows.md for the format"))
            }
        }
    }

    fn get(&self, key: &str) -> Option<&'a Value> {
        let value = self.fields.iter().find(|field| field.key == key).map(|field| &field.value);
        value.filter(|value| !matches!(value.shape, Shape::Null))
    }

    fn need(&self, key: &str) -> Result<&'a Value, LoadError> {
        self.get(key).ok_or_else(|| self.file.error(self.at, format!("`{key}` is missing"), "add it"))
    }
}

struct Reader<'a> {
    file: &'a SourceFile,
    ids: BTreeSet<&'a str>,
    steps: usize,
    /// The first use of each key that has no meaning here.
    ignored: Vec<&'a Field>,
}

impl<'a> Reader<'a> {
    fn table(&mut self, value: &'a Value, keys: &[&str]) -> Result<Table<'a>, LoadError> {
        let table = Table::new(self.file, value)?;
        for field in table.fields.iter().filter(|field| !keys.contains(&&*field.key)) {
            if !MEANINGLESS.contains(&&*field.key) {
                let fix = format!("remove it. The keys here are: {}", keys.join(", "));
                return Err(self.file.error(field.at, format!("unsupported key `{}`", field.key), fix));
            } else if self.ignored.iter().all(|own| own.key != field.key) {
                self.ignored.push(field);
            }
        }
        Ok(table)
    }

    fn text(&self, value: &'a Value) -> Result<&'a str, LoadError> {
        match &value.shape {
            Shape::Text(text) => Ok(text),
            _ => Err(self.file.error(value.at, "expected text", "write it in quotes")),
        }
    }

    fn template(&self, value: &'a Value) -> Result<Template, LoadError> {
        Ok(Template::new(self.text(value)?, value.at))
    }

    fn check_name(&self, name: &str, at: usize) -> Result<(), LoadError> {
        if (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_name_character) {
            return Ok(());
        }
        Err(self.file.error(
            at,
            "it is not a valid name",
            format!("use 1 to {MAX_NAME} letters, digits, `_` and `-`"),
        ))
    }

    /// A map whose keys are names that the recipe declares.
    fn entries(&self, value: Option<&'a Value>) -> Result<&'a [Field], LoadError> {
        let fields = value.map_or(Ok(&[][..]), |value| Table::new(self.file, value).map(|own| own.fields))?;
        if let Some(excess) = fields.get(MAX_ENTRIES) {
            return Err(self.file.error(
                excess.at,
                format!("there are more than {MAX_ENTRIES}"),
                "use fewer",
            ));
        }
        fields.iter().try_for_each(|field| self.check_name(&field.key, field.at)).map(|()| fields)
    }

    fn choice<T: Copy>(&self, value: &'a Value, what: &str, options: &[(&str, T)]) -> Result<T, LoadError> {
        let text = self.text(value)?;
        options.iter().find(|(word, _)| *word == text).map(|(_, meaning)| *meaning).ok_or_else(|| {
            let words: Vec<_> = options.iter().map(|(word, _)| *word).collect();
            self.file.error(
                value.at,
                format!("unsupported {what} `{text}`"),
                format!("use one of: {}", words.join(", ")),
            )
        })
    }

    fn nodes(&mut self, table: &Table<'a>, key: &str, depth: usize) -> Result<Vec<Node>, LoadError> {
        let list = table.need(key)?;
        match &list.shape {
            Shape::List(items) if !items.is_empty() => {
                items.iter().map(|item| self.node(item, depth)).collect()
            }
            _ => Err(self.file.error(
                list.at,
                format!("`{key}` is not a list of nodes"),
                "give it at least one",
            )),
        }
    }

    fn node(&mut self, value: &'a Value, depth: usize) -> Result<Node, LoadError> {
        type Read<'a> = fn(&mut Reader<'a>, &Table<'a>, usize) -> Result<Kind, LoadError>;
        let types: [(&str, (&[&str], Read<'a>)); 4] = [
            ("step", (&["agent", "prompt", "artifacts"], Self::step)),
            ("sequence", (&["steps"], Self::sequence)),
            ("repeat", (&["steps", "maxIterations", "stopCondition", "onMaxIterations"], Self::repeat)),
            ("parallel", (&["branches", "joinPolicy"], Self::parallel)),
        ];
        if depth > MAX_DEPTH {
            return Err(self.file.error(
                value.at,
                format!("nodes are nested more than {MAX_DEPTH} deep"),
                "flatten them",
            ));
        }
        let (keys, read) = self.choice(Table::new(self.file, value)?.need("type")?, "node type", &types)?;
        let table = self.table(value, &[&["type", "id", "description"], keys].concat())?;
        let written = table.need("id")?;
        let id = self.text(written)?;
        self.check_name(id, written.at)?;
        if id == "previous" || id.split('.').next() == Some("artifacts") {
            return Err(self.file.error(
                written.at,
                format!("templates use `{id}` themselves"),
                "choose another id",
            ));
        } else if !self.ids.insert(id) {
            return Err(self.file.error(
                written.at,
                format!("duplicate id `{id}`"),
                "give each node its own",
            ));
        }
        Ok(Node { id: id.into(), kind: read(self, &table, depth + 1)? })
    }

    fn step(&mut self, table: &Table<'a>, _depth: usize) -> Result<Kind, LoadError> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return Err(self.file.error(
                table.at,
                format!("there are more than {MAX_STEPS} steps"),
                "split the recipe",
            ));
        }
        let (agent, artifacts) = (table.need("agent")?, self.entries(table.get("artifacts"))?);
        let artifact = |field: &'a Field| Ok((field.key.clone(), self.template(&field.value)?));
        Ok(Kind::Step(Step {
            agent: self.text(agent)?.into(),
            agent_at: agent.at,
            prompt: self.template(table.need("prompt")?)?,
            artifacts: artifacts.iter().map(artifact).collect::<Result<_, LoadError>>()?,
        }))
    }

    fn sequence(&mut self, table: &Table<'a>, depth: usize) -> Result<Kind, LoadError> {
        Ok(Kind::Sequence(self.nodes(table, "steps", depth)?, None))
    }

    fn repeat(&mut self, table: &Table<'a>, depth: usize) -> Result<Kind, LoadError> {
        let written = table.need("maxIterations")?;
        let rounds = self.text(written)?.parse().ok().filter(|rounds| (1..=MAX_ITERATIONS).contains(rounds));
        let rounds = rounds.ok_or_else(|| {
            self.file.error(
                written.at,
                "`maxIterations` is out of range",
                format!("use 1 to {MAX_ITERATIONS}"),
            )
        })?;
        let until = table.get("stopCondition").map(|own| self.stop_condition(own)).transpose()?;
        let options = [("abort", AtLimit::Abort), ("continue", AtLimit::Continue), ("pause", AtLimit::Pause)];
        let at_limit = match table.get("onMaxIterations") {
            Some(word) => self.choice(word, "`onMaxIterations`", &options)?,
            None if until.is_some() => AtLimit::Abort,
            None => AtLimit::Continue,
        };
        Ok(Kind::Sequence(self.nodes(table, "steps", depth)?, Some(Repeat { rounds, until, at_limit })))
    }

    fn stop_condition(&mut self, value: &'a Value) -> Result<String, LoadError> {
        let written = self.table(value, &["containsText"])?.need("containsText")?;
        match self.text(written)? {
            "" => Err(self.file.error(
                written.at,
                "every output contains the empty text",
                "name a word to look for",
            )),
            text => Ok(text.into()),
        }
    }

    fn parallel(&mut self, table: &Table<'a>, depth: usize) -> Result<Kind, LoadError> {
        let options = [("all", Join::All), ("allSettled", Join::AllSettled), ("any", Join::Any)];
        let join = table
            .get("joinPolicy")
            .map_or(Ok(Join::All), |word| self.choice(word, "`joinPolicy`", &options))?;
        Ok(Kind::Parallel(self.nodes(table, "branches", depth)?, join))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn step(id: &str, prompt: &str) -> String {
        format!("{{type: step, id: {id}, agent: a, prompt: '{prompt}'}}")
    }

    pub fn group(kind: &str, id: &str, keys: &str, nodes: &[String]) -> String {
        let list = if kind == "parallel" { "branches" } else { "steps" };
        format!("{{type: {kind}, id: {id}, {list}: [{}], {keys}}}", nodes.join(", "))
    }

    pub fn recipe(nodes: &[String]) -> Result<Recipe, LoadError> {
        parse("r.yaml", &format!("inputs: {{task: string}}\nsteps: [{}]", nodes.join(", ")))
    }

    fn parse(name: &str, text: &str) -> Result<Recipe, LoadError> {
        Recipe::parse(SourceFile::new(name.into(), text.into()))
    }

    #[track_caller]
    pub fn assert_refused(parsed: Result<Recipe, LoadError>, part: &str) {
        let summary = parsed.err().unwrap().summary();
        assert!(summary.contains(part), "expected {part:?} in {summary:?}");
    }

    #[test]
    fn a_workflow_mistake_has_its_place() {
        let first = "steps:\n- type: step\n  id: a\n  agent: x\n  prompt: |\n    déjà vu, 日本語\n";
        for (rest, error) in [
            ("- type: watch\n  id: b", "7:9: unsupported node type `watch`"),
            ("- {type: step, id: a, agent: x, prompt: p}", "7:20: duplicate id `a`"),
            ("- {type: step, id: b, agent: x}", "7:3: `prompt` is missing"),
            ("- {type: step, id: previous}", "7:20: templates use `previous`"),
            ("- {type: step, id: 'a b'}", "7:20: it is not a valid name"),
            ("  promt: x", "7:3: unsupported key `promt`"),
            ("  agent: y", "7:3: duplicate key `agent`"),
            ("  artifacts: {{x}}", "7:15: a key must be text"),
            ("- {type: sequence, id: s, steps: []}", "7:34: `steps` is not a list of nodes"),
            ("- {type: repeat, id: r, maxIterations: 1001}", "7:40: `maxIterations` is out of range"),
            (
                "- {type: repeat, id: r, maxIterations: 1, stopCondition: {fileCheck: x}}",
                "7:59: unsupported key",
            ),
            ("- {type: parallel, id: p, joinPolicy: race}", "7:39: unsupported `joinPolicy` `race`"),
            ("---\nsteps: []", "8:1: the file has a second document"),
        ] {
            for ending in ["\n", "\r\n"] {
                assert_refused(
                    parse("r.yml", &format!("{first}{rest}").replace('\n', ending)),
                    &format!("r.yml:{error}"),
                );
            }
        }
        assert_refused(
            parse("r.json", "{\"steps\": [\n {\"type\": \"é\"}]}"),
            "r.json:2:11: unsupported node",
        );
        assert_refused(parse("r.json", "{\"steps\": [\n {} {}]}"), "r.json:2:4: it is not JSON");
        ["r.json", "r.yaml"]
            .into_iter()
            .for_each(|name| assert_refused(parse(name, "\n"), "the recipe is empty"));
    }

    #[test]
    fn a_workflow_has_at_most_fifty_steps_nested_eight_deep() {
        let steps = |count| (0..count).map(|n| step(&format!("s{n}"), "")).collect::<Vec<_>>();
        let nested = |depth| {
            (1..depth).fold(steps(1), |inner, n| vec![group("sequence", &format!("g{n}"), "", &inner)])
        };
        assert_eq!([steps(50), nested(8)].map(|nodes| recipe(&nodes).unwrap().steps().count()), [50, 1]);
        assert_refused(recipe(&steps(51)), "more than 50 steps");
        assert_refused(recipe(&nested(9)), "more than 8 deep");
    }

    #[test]
    fn a_workflow_may_have_aliases_but_no_bomb() {
        let shared = "steps:\n- {type: step, id: a, agent: &who x, prompt: p}\n- {type: step, id: b, agent: *who, prompt: p}";
        assert_eq!(parse("r.yaml", shared).unwrap().steps().last().unwrap().1.agent, "x");
        let levels = |width: usize| {
            let level = |n| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(width));
            format!("l0: &l0 x\n{}", (1..99).map(level).collect::<String>())
        };
        assert_refused(parse("r.yaml", &levels(9)), "aliases stand for more than");
        let anchors = format!("{}{}{}", "&a [".repeat(60), "x,".repeat(9000), "]".repeat(60));
        assert_refused(parse("r.yaml", &anchors), "aliases stand for more than");
        assert_refused(parse("r.yaml", &levels(1)), "nested more than 64 deep");
        assert_refused(parse("r.yaml", "steps: &s [*s]"), "inside its own anchor");
        assert_refused(parse("r.yaml", &"- ".repeat(100_000)), "nested more than 64 deep");
        assert_refused(parse("r.json", &"[".repeat(100_000)), "nesting depth");
    }
}
