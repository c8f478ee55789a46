//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use box_core::approvals::{Reach, Scope};
use box_core::config::parse_duration;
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
    /// Write a short box.toml and policy.dw for this project
    Init {
        /// The agent [default: the one that the project or PATH suggests]
        harness: Option<String>,
    },
    /// Show what the last run has changed
    Diff(DiffOptions),
    /// Put back what the last run has changed. A second time, put back what that has
    Undo {
        #[command(flatten)]
        selection: Selection,
        /// Also put back what has been changed again since the run
        #[arg(long)]
        force: bool,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
    /// Write the records as one HTML page
    Report {
        /// [default: standard output, or a file in the box's directory if that is a terminal]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Only this run
        #[arg(long, value_name = "ID")]
        run: Option<String>,
    },
    /// Show what was decided
    Log(LogOptions),
    /// Try what this host can enforce, and say how to fix the rest
    Doctor {
        /// Print an AppArmor profile that gives this binary user namespaces
        #[arg(long, conflicts_with = "json")]
        apparmor: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show what a running box enforces now
    Status(Format),
    /// Explain why a path or a URL is reachable or not, or the last denials
    Why {
        #[arg(value_name = "PATH|URL")]
        target: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List the requests that are waiting for an answer, or answer one
    Approve(ApproveOptions),
    /// Show decisions as they are made, and answer questions as they come
    Watch,
    /// Work with the history that rules look back on
    #[command(subcommand)]
    History(HistoryCommand),
    /// Work with MCP servers
    #[command(subcommand)]
    Mcp(McpCommand),
    /// Work with the policy
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Work with saved recipes of several steps
    #[command(subcommand)]
    Workflow(WorkflowCommand),
    /// Accept ./box.toml and its policy as they are now
    Trust {
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
    /// Forget the subscription login that your boxes share
    Logout { harness: String },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
}

#[derive(Args)]
pub struct Selection {
    /// Only these, and what is below them
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Another run than the last
    #[arg(long, value_name = "ID")]
    pub run: Option<String>,
}

#[derive(Args)]
pub struct DiffOptions {
    #[command(flatten)]
    pub selection: Selection,
    /// Only the names
    #[arg(long)]
    pub stat: bool,
    /// List the runs whose changes are kept
    #[arg(long, conflicts_with_all = ["paths", "run", "stat"])]
    pub runs: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum McpCommand {
    /// Serve an `[mcp.*]` server, or any command, on stdin and stdout, sandboxed and brokered
    Wrap(WrapOptions),
    /// Turn a client's `mcpServers` into tables, and print the entries that wrap them
    Import {
        /// The client's JSON file
        file: PathBuf,
        /// Also put those entries in the client's file, keeping a backup
        #[arg(long)]
        write: bool,
    },
    /// Show how a server's withheld tools have changed, and accept that
    Accept {
        #[arg(value_name = "NAME")]
        server: String,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Subcommand)]
pub enum WorkflowCommand {
    /// Run a recipe, each step in a sandbox of its own
    Run {
        /// Its name, or its file
        #[arg(value_name = "NAME")]
        recipe: String,
        #[arg(value_name = "KEY=VALUE")]
        inputs: Vec<String>,
        /// Print the run's id, and go on in the background
        #[arg(long)]
        detach: bool,
        #[command(flatten)]
        flags: RunFlags,
    },
    /// Check a recipe without running it: exits 1 if it is invalid
    Validate {
        /// Its name, or its file [default: every recipe]
        #[arg(value_name = "NAME")]
        recipe: Option<String>,
    },
    /// List the recipes
    List(Format),
    /// List the runs, or show the steps and the output of one
    Status {
        /// A run, or a recipe for its latest
        #[arg(value_name = "ID|NAME")]
        run: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// End a run, and every process of its steps
    Cancel {
        /// [default: the latest that is going on]
        #[arg(value_name = "ID|NAME")]
        run: Option<String>,
    },
    /// Go on with a run, without repeating the steps that have finished
    Resume {
        /// [default: the latest that has stopped short]
        #[arg(value_name = "ID|NAME")]
        run: Option<String>,
        /// Print the run's id, and go on in the background
        #[arg(long)]
        detach: bool,
        /// Print no banner, progress or notice
        #[arg(long)]
        quiet: bool,
    },
}

#[derive(Subcommand)]
pub enum HistoryCommand {
    /// Forget it, and record that
    Reset {
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args, Clone, Copy, Default)]
pub struct Format {
    /// One JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Report errors, and rules that probably do not mean what they seem to
    Check {
        /// Check this file in place of the box's policy
        #[arg(value_name = "FILE")]
        policy: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Print every rule in effect, with its origin
    Show(Format),
    /// Decide a request without making it: exits 0 on permit and 1 on deny
    Eval {
        /// Such as http:request, or SERVER::TOOL
        action: String,
        #[arg(value_name = "FIELD=VALUE")]
        fields: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Run scenarios of timed requests and expected verdicts
    Test {
        /// [default: each *.test.toml beside the configuration]
        files: Vec<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// List the verdicts of a recorded run that the present rules would flip
    Replay {
        /// [default: the last]
        #[arg(long, value_name = "ID")]
        run: Option<String>,
        /// Try this file in place of the box's policy
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Print permits for what a run was denied, for you to review
    Learn {
        /// [default: the last]
        #[arg(long, value_name = "ID")]
        run: Option<String>,
    },
    /// Ask the MCP servers for their tools, and write the schemas that a policy is validated against
    GenerateSchema {
        /// Where to write actions.cedarschema and events.dwschema
        #[arg(long, value_name = "DIR")]
        output_dir: PathBuf,
    },
}

#[derive(Args)]
pub struct ApproveOptions {
    /// The request to answer
    pub id: Option<String>,
    /// Deny it
    #[arg(long, requires = "id")]
    pub deny: bool,
    /// Make the answer a rule for this run, this project or all of yours
    #[arg(long, requires = "id", default_value = "once", value_name = "once|run|project|user", value_parser = lasting)]
    pub scope: Lasting,
    /// What that rule covers: this very target, its prefix, or the whole tool or host
    #[arg(long, requires = "id", default_value = "exact", value_name = "exact|prefix|all", value_parser = word::<Reach>)]
    pub reach: Reach,
    /// List the saved rules
    #[arg(long, conflicts_with = "id")]
    pub saved: bool,
    /// Remove a saved rule
    #[arg(long, value_name = "ID", conflicts_with_all = ["id", "saved"])]
    pub revoke: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

/// `None` for an answer that is given once.
#[derive(Clone)]
pub struct Lasting(pub Option<Scope>);

fn word<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_value(text.into())
}

fn lasting(text: &str) -> serde_json::Result<Lasting> {
    (text != "once").then(|| word(text)).transpose().map(Lasting)
}

#[derive(Args)]
pub struct WrapOptions {
    /// The name of its table
    #[arg(value_name = "NAME", required_unless_present = "command")]
    #[arg(conflicts_with_all = ["command", "allow_host", "read", "write", "env", "timeout"])]
    pub server: Option<String>,
    #[command(flatten)]
    pub grants: Grants,
    /// Pass this variable on to the server
    #[arg(long, value_name = "NAME")]
    pub env: Vec<String>,
    /// How long the server may be silent during a call [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// A server that has no table
    #[arg(last = true)]
    pub command: Vec<String>,
}

#[derive(Args, Default)]
pub struct Grants {
    /// Also allow this host, as `[network] allow` does
    #[arg(long, value_name = "HOST")]
    pub allow_host: Vec<String>,
    /// Also allow reading this file or tree
    #[arg(long, value_name = "PATH")]
    pub read: Vec<PathBuf>,
    /// Also allow reading and changing this file or tree
    #[arg(long, value_name = "PATH")]
    pub write: Vec<PathBuf>,
    /// Print no banner, summary or notice
    #[arg(long)]
    pub quiet: bool,
}

#[derive(Args, Default)]
pub struct RunFlags {
    #[command(flatten)]
    pub grants: Grants,
    /// Make this port of the host's loopback reach the sandbox's
    #[arg(long, value_name = "PORT[:SANDBOX_PORT]")]
    pub publish: Vec<Published>,
    /// Also apply this preset, as `presets` does
    #[arg(long, value_name = "NAME")]
    pub preset: Vec<String>,
}

#[derive(Args, Clone, Default)]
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
    /// Check that no line has been edited, removed or moved
    #[arg(long, conflicts_with_all = ["follow", "denied"])]
    pub verify: bool,
    #[command(flatten)]
    pub format: Format,
}
