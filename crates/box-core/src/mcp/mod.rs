//! MCP as the rest of the box sees it: tools as actions, and what a transport asks of the broker.

mod tool;
mod types;

use std::sync::Arc;
use std::time::Duration;

pub use self::tool::{ToolAction, ToolRules, namespace_of};
pub(crate) use self::types::Type;

/// The largest message, or batch of them.
pub const MAX_MESSAGE: usize = 64 << 20;

/// What becomes of a frame, which is one message or a batch.
#[derive(Default)]
pub struct Handled {
    pub onward: Onward,
    /// What its sender is told.
    pub back: Option<Vec<u8>>,
    /// Why some of it was refused, if a rule did that.
    pub denial: Option<crate::Denial>,
}

#[derive(Default)]
pub enum Onward {
    Unchanged,
    Changed(Vec<u8>),
    #[default]
    Nothing,
}

/// What the headers of an HTTP request say that its message is.
#[derive(Clone, Default)]
pub struct Claims {
    pub method: Option<String>,
    pub name: Option<String>,
}

/// The broker's side of one HTTP exchange with a server. Its methods may block.
pub trait Conversation: Send + Sync {
    /// A `tools/list` of the broker's own, whose answer it needs before it can decide `frame`.
    fn question(&self, frame: &[u8]) -> Option<Vec<u8>>;
    fn client_said(&self, frame: &[u8], claims: &Claims) -> Handled;
    fn server_said(&self, frame: &[u8]) -> Handled;
    /// The client's answers for the requests that the server has been silent on for too long.
    fn overdue(&self) -> Vec<Vec<u8>>;
    /// The same for all that are open, now that the server has done `what`.
    fn abandon(&self, what: &str) -> Vec<Vec<u8>>;
    /// How long the server has to begin its answer.
    fn patience(&self) -> Duration;
}

/// Begins a conversation with one server.
pub type Broker = Arc<dyn Fn() -> Arc<dyn Conversation> + Send + Sync>;
