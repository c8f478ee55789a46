//! `box mcp accept` and `box mcp import`.

mod entry;
mod import;

use box_mcp_broker::{Change, Pins};

pub use self::import::{Files, import};
use crate::box_dir::BoxDir;
use crate::error::{Error, say};
use crate::trust::confirm;

pub fn accept(box_dir: &BoxDir, server: &str, yes: bool) -> Result<(), Error> {
    let mut all = Pins::all(&box_dir.pins());
    // A server with no table has a digest of its command after its name.
    all.retain(|(name, _)| name.split('@').next() == Some(server));
    if all.is_empty() {
        return Err(Error::NoPins(server.into()));
    }
    let changes = all.iter().map(|(_, pins)| pins.changes()).collect::<Result<Vec<_>, _>>()?;
    let lines: Vec<_> = changes.iter().flatten().flat_map(Change::lines).collect();
    if lines.is_empty() {
        say(format_args!("no tool of `{server}` is withheld"));
        return Ok(());
    }
    say(format_args!("`{server}` has changed these:\n{}", lines.join("\n")));
    if !yes && !confirm("accept them?") {
        return Err(Error::NotConfirmed("accepted"));
    }
    Ok(all.iter().zip(&changes).try_for_each(|((_, pins), changes)| pins.accept(changes))?)
}
