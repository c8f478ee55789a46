//! Stands between an MCP client and a stdio server, and has every request decided as `mcp:call`.
//!
//! What is permitted is forwarded byte for byte. What cannot be read in exactly one way is refused.
#![forbid(unsafe_code)]

mod lines;
mod message;
mod session;

pub use session::relay;
