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
    /// The rule that refused some of it, if one did.
    pub rule: Option<String>,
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
    /// How long the server has to begin its answer.
    fn patience(&self) -> Duration;
}

/// Begins a conversation with one server.
pub type Broker = Arc<dyn Fn() -> Arc<dyn Conversation> + Send + Sync>;
