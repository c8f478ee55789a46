//! What is known of a server's tools: their pins, their rules, and which may be shown or called.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use box_core::mcp::{Broker, ToolRules};
use box_core::policy::Policy;
use box_core::text::{clip, printable};
use box_core::{Actor, Reason, Request, Standing};
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use crate::pins::{Change, Pins};
use crate::session::Session;

/// A call that is refused for what the list said has the server asked again, at most this often.
const RELISTING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Stdio,
    Http,
}

/// One server, as all of a client's sessions with it see it.
pub struct Server {
    pub(crate) actor: Actor,
    pub(crate) name: String,
    pub(crate) transport: Transport,
    /// For a call, during which it says nothing.
    pub(crate) timeout: Duration,
    /// What the configuration says about its calls.
    standing: Standing,
    pins: Pins,
    /// The command that accepts a changed tool.
    acceptance: String,
    /// Tells the person something, on one line.
    notify: Box<dyn Fn(&str) + Send + Sync>,
    catalog: Mutex<Catalog>,
}

/// The rules that a call must also pass, or why there can be no call.
pub(crate) type Listed = Result<Option<Arc<ToolRules>>, Reason>;

const PINNED: &str = "pinned";

#[derive(Default)]
struct Catalog {
    /// Of the policy that it is from.
    edition: u64,
    tools: HashMap<String, Listed>,
    /// The definitions that their rules are checked against. None is ever removed: a tool that another stream is
    /// just adding would otherwise have no rules after the next reload.
    accepted: BTreeMap<String, Json>,
    /// When the broker's own listing last ended, and whether it was whole.
    listed: Option<(Instant, bool)>,
    reported: bool,
}

impl Server {
    pub fn new(actor: Actor, name: &str, transport: Transport, timeout: Duration, pins: Pins) -> Self {
        let notify = Box::new(|text: &str| tracing::info!("{text}"));
        Self {
            actor,
            name: name.into(),
            transport,
            timeout,
            standing: Standing::Undecided,
            pins,
            acceptance: format!("box mcp accept {name}"),
            notify,
            catalog: Mutex::default(),
        }
    }

    /// Its calls need no permit. A forbid still denies them.
    pub fn permitted(self) -> Self {
        Self { standing: Standing::Granted("command"), ..self }
    }

    /// `acceptance` is the whole command that accepts a changed tool, from any directory.
    pub fn notifying(self, acceptance: String, notify: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { acceptance, notify: Box::new(notify), ..self }
    }

    pub fn into_broker(self) -> Broker {
        let server = Arc::new(self);
        Arc::new(move || Arc::new(Session::new(server.clone())))
    }

    pub(crate) fn request(&self, method: &str, item: Option<(&'static str, &str)>) -> Request {
        Request::mcp(&self.name, method, item).with_standing(self.standing.clone())
    }

    pub(crate) fn say(&self, text: &str) {
        (self.notify)(&format!("mcp.{}: {text}", self.name));
    }

    /// Under another policy the rules are worked out again. Were the tools forgotten, a call at that moment would be refused.
    fn catalog(&self) -> MutexGuard<'_, Catalog> {
        let (mut catalog, edition) = (self.catalog.lock(), self.actor.edition());
        if catalog.edition != edition {
            (catalog.edition, catalog.reported) = (edition, false);
            let (policy, Catalog { tools, accepted, .. }) = (self.actor.policy(), &mut *catalog);
            for (name, listed) in
                tools.iter_mut().filter(|(_, own)| !own.as_ref().is_err_and(|why| why.id == PINNED))
            {
                *listed = self.rules(&policy, name, accepted);
            }
        }
        catalog
    }

    fn rules(&self, policy: &Policy, tool: &str, accepted: &BTreeMap<String, Json>) -> Listed {
        ToolRules::new(policy, &self.name, tool, &|name| accepted.get(name)).map(|rules| rules.map(Arc::new))
    }

    /// The server has said that its tools have changed.
    pub(crate) fn forget(&self) {
        let mut catalog = self.catalog();
        *catalog = Catalog { accepted: std::mem::take(&mut catalog.accepted), ..Catalog::default() };
    }

    pub(crate) fn needs_listing(&self, tool: &str) -> bool {
        let catalog = self.catalog();
        match catalog.listed {
            _ if matches!(catalog.tools.get(tool), Some(Ok(_))) => false,
            None => true,
            Some((time, _)) => {
                drop(catalog);
                time.elapsed() > RELISTING && self.tool(tool).is_err()
            }
        }
    }

    pub(crate) fn end_listing(&self, whole: bool) {
        self.catalog().listed = Some((Instant::now(), whole));
        if whole {
            self.report_unlisted();
        }
    }

    /// Once the whole list has been seen.
    pub(crate) fn report_unlisted(&self) {
        let mut catalog = self.catalog();
        let first = !std::mem::replace(&mut catalog.reported, true);
        let named = self.actor.policy().tools_named(&self.name);
        let missing: Vec<_> =
            named.into_iter().filter(|name| first && !catalog.tools.contains_key(*name)).collect();
        drop(catalog);
        missing.iter().for_each(|name| {
            self.say(&format!("the policy names the tool `{}`, which it does not list", printable(name)))
        });
    }

    /// A tool that is not listed is the server's to refuse, unless a rule or a pin could be avoided that way.
    pub(crate) fn tool(&self, name: &str) -> Listed {
        let catalog = self.catalog();
        if let Some(listed) = catalog.tools.get(name) {
            return listed.clone();
        }
        let whole = catalog.listed.is_some_and(|(_, whole)| whole);
        let (policy, withholds) = (self.actor.policy(), catalog.tools.values().any(Result::is_err));
        drop(catalog);
        let why = if whole {
            (withholds || policy.tells_tools_apart(&self.name))
                .then_some("The server does not list this tool.")
        } else {
            let pinned = self.pins.see(&[]).map_or(true, |accepted| !accepted.is_empty());
            (pinned || !policy.tools_named(&self.name).is_empty())
                .then_some("The server did not answer `tools/list`, so this tool cannot be checked.")
        };
        why.map_or(Ok(None), |why| Err(Reason::new("unlisted", why)))
    }

    /// Takes in a page of `tools/list`, and returns the tools that the client may see.
    pub(crate) fn learn<'a>(&self, page: &[&'a RawValue]) -> Result<Vec<&'a str>, String> {
        let read = |raw: &&'a RawValue| {
            let mut definition: Json = serde_json::from_str(raw.get()).ok()?;
            // It is not shown to the model, and may differ from one list to the next.
            definition.as_object_mut()?.shift_remove("_meta");
            Some((definition["name"].as_str()?.to_owned(), definition, raw.get()))
        };
        let tools: Vec<_> = page.iter().filter_map(read).collect();
        let listed: Vec<_> = tools.iter().map(|(name, definition, _)| (name.as_str(), definition)).collect();
        let accepted = self.pins.see(&listed).map_err(|error| error.to_string())?;
        self.catalog().accepted.extend(accepted.clone());
        let (edition, policy, mut shown) = (self.actor.edition(), &*self.actor.policy(), Vec::new());
        for (name, definition, text) in &tools {
            let change = accepted
                .get(name)
                .filter(|own| *own != definition)
                .map(|own| Change::new(name, own, definition));
            let listed = match &change {
                Some(_) => Err(Reason::new(
                    PINNED,
                    format!(
                        "This tool's definition has changed since it was first used, so it is withheld until a person has run \
                     `box mcp accept {}`.",
                        self.name
                    ),
                )),
                None => self.rules(policy, name, &accepted),
            };
            let request = self.request("tools/call", Some(("tool", name)));
            let mut catalog = self.catalog();
            // If the policy has changed meanwhile, its next use must see that.
            catalog.edition = edition;
            let before = catalog.tools.insert(name.clone(), listed.clone());
            drop(catalog);
            match listed {
                Ok(rules) if rules.as_ref().is_some_and(|rules| rules.is_always_forbidden(policy)) => {}
                Ok(_) => shown.extend((!self.actor.never_permits(request)).then_some(*text)),
                Err(_) if matches!(before, Some(Err(_))) => {}
                Err(reason) => {
                    let _ = self.actor.verify(request.with_standing(Standing::Refused(reason.clone())));
                    self.say(&format!(
                        "`{}`: {}",
                        printable(&clip(name, 200)),
                        printable(reason.description.as_deref().unwrap_or_default())
                    ));
                    change
                        .iter()
                        .flat_map(Change::lines)
                        .take(20)
                        .chain(change.as_ref().map(|_| format!("to accept that: {}", self.acceptance)))
                        .for_each(|line| self.say(&clip(&line, 1000)));
                }
            }
        }
        Ok(shown)
    }
}
