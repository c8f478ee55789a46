//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use box_core::network::Published;
use clap::{Args, Parser, Subcommand};

/// Runs an AI agent in a sandbox, under a policy that sees what it has done.
#[derive(Parser)]
#[command(name = "box", version)]
pub struct Arguments {
    /// The box's configuration [default: ./box.toml, else built-in defaults]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Use another box of this workspace, with its own history
    #[arg(long, global = true)]
    pub name: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the agent
    Run {
        #[command(flatten)]
        flags: RunFlags,
        /// Added to `agent.command`, or the command if there is none
        #[arg(trailing_var_arg = true)]
        args: Vec<OsString>,
    },
    /// Run another command under the agent's grants, policy and history
    Exec {
        #[command(flatten)]
        flags: RunFlags,
        #[arg(trailing_var_arg = true, required = true)]
        command: Vec<OsString>,
    },
    /// Show what was decided
    Log(LogOptions),
    /// Work with MCP servers
    #[command(subcommand)]
    Mcp(McpCommand),
    /// Accept ./box.toml and its policy as they are now
    Trust {
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Subcommand)]
pub enum McpCommand {
    /// Serve an `[mcp.*]` server on stdin and stdout, sandboxed and brokered
    Wrap {
        /// The name of its table
        #[arg(value_name = "NAME")]
        server: String,
    },
}

#[derive(Args, Default)]
pub struct RunFlags {
    /// Also allow this host, as `[network] allow` does
    #[arg(long, value_name = "HOST")]
    pub allow_host: Vec<String>,
    /// Also allow reading this file or tree
    #[arg(long, value_name = "PATH")]
    pub read: Vec<PathBuf>,
    /// Also allow reading and changing this file or tree
    #[arg(long, value_name = "PATH")]
    pub write: Vec<PathBuf>,
    /// Make this port of the host's loopback reach the sandbox's
    #[arg(long, value_name = "PORT[:SANDBOX_PORT]")]
    pub publish: Vec<Published>,
    /// Print no notices
    #[arg(long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct LogOptions {
    /// Keep printing new decisions
    #[arg(long)]
    pub follow: bool,
    /// Only denials
    #[arg(long)]
    pub denied: bool,
    /// Only this run
    #[arg(long, value_name = "ID")]
    pub run: Option<String>,
    /// One JSON object a line
    #[arg(long)]
    pub json: bool,
}
