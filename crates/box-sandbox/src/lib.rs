//! Containment: namespaces, mounts, Landlock, seccomp, and the mediation of system calls.
//!
//! The supervisor holds a [`Sandbox`]. Inside it, [`init`] builds the walls and starts the workload,
//! whose file operations, launches and connections stop in the kernel until a mediator thread of the
//! supervisor has decided and performed them. All unsafe code is in `sys`.

mod cgroup;
mod channel;
pub mod diagnosis;
mod error;
mod family;
mod filter;
pub mod first;
pub mod init;
mod mediator;
pub mod process;
mod protocol;
mod sandbox;
#[allow(unsafe_code)]
mod sys;
mod tether;
mod warden;

pub use cgroup::has_delegated_cgroup;
pub use channel::Channel;
pub use error::SetupError;
pub use init::walls::landlock_abi;
pub use mediator::{Fixtures, HandOver, Steer};
pub use protocol::{Anchors, Control, Program, Report};
pub use sandbox::{Endpoints, Sandbox, Setup, Starting};
pub use sys::terminal::{copy_window_size, window_size};
pub use warden::Warden;
