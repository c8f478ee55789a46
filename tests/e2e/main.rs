//! End-to-end tests of the built binary, as a non-root user, against mock servers on loopback.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod approvals;
mod claude_code;
mod configuration;
mod containment;
mod examples;
mod faithfulness;
mod files;
mod gateway;
mod history;
mod hosts;
mod landlock;
mod launches;
mod lifecycle;
mod limits;
mod manual;
mod mcp;
mod parsers;
mod policy;
mod presets;
mod protected;
mod records;
mod report;
mod sockets;
mod strain;
mod streams;
mod support;
mod telemetry;
mod tools;
mod undo;
mod workflows;
