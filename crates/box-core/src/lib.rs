//! The part of box that decides: configuration, events, policy, history and records.
//!
//! An enforcement point copies what a sandbox asks for into a [`Request`], passes it to
//! [`Actor::decide`], and acts on that same value while it holds the [`Permit`].
#![forbid(unsafe_code)]

pub mod annex;
pub mod approvals;
pub mod claims;
mod clock;
pub mod config;
mod denial;
pub mod dev;
mod event;
pub mod files;
mod fit;
mod git;
pub mod harness;
pub mod history;
pub mod host;
pub mod launch;
mod log;
pub mod mcp;
pub mod network;
mod ongoing;
pub mod paths;
mod pattern;
pub mod place;
pub mod policy;
pub mod protect;
pub mod records;
pub mod report;
mod runtime;
pub mod secrecy;
mod source;
pub mod text;
pub mod tracked;
pub mod undo;
pub mod url;
pub mod view;
pub mod workbench;

pub use denial::{Denial, Reason};
pub use event::{Action, Correlation, FileOperation, HttpRequest, Outcome, Request, Standing};
pub use fit::Fit;
pub use log::{Actor, EventLog, OpenError, Permit, Unwritten};
pub use ongoing::Ongoing;
pub use source::{LoadError, SourceFile};
