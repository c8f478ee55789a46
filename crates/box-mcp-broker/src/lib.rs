//! Stands between an MCP client and a server, and has every request decided, whichever way it goes.
//!
//! What is permitted is forwarded byte for byte. What cannot be read in exactly one way is refused.
//! A [`Server`] makes the decisions and does no I/O with either side: `stdio` here, and the gateway for
//! HTTP, carry its frames.
#![forbid(unsafe_code)]

mod catalog;
mod discover;
mod json;
mod lines;
mod message;
mod pins;
#[doc(hidden)]
pub mod properties;
mod session;
mod stdio;

pub use catalog::{Server, Transport};
pub use discover::{DiscoveryError, discover};
pub use pins::{Change, PinError, Pins};
pub use stdio::relay;
