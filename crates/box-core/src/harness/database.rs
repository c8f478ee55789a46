//! The part of an agent's SQLite database that holds its login.

use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, MAIN_DB};

use crate::git::{MAX_SMALL_FILE, open, read_up_to};

const MAX_BYTES: u64 = 512 << 20;
const PATIENCE: Duration = Duration::from_secs(5);
/// The header's two bytes that say whether there is a write-ahead log, which a database in memory cannot have.
const JOURNAL_MODE: std::ops::Range<usize> = 18..20;

/// A database with the schema of the one at `path`, and the rows of these tables alone.
pub(super) fn excerpt(path: &Path, tables: &[String]) -> Option<Vec<u8>> {
    let mut content = read_up_to(open(path)?, MAX_BYTES)?;
    content.get_mut(JOURNAL_MODE)?.fill(1);
    keep_only(&content, tables).ok().filter(|excerpt| excerpt.len() as u64 <= MAX_SMALL_FILE)
}

/// A sandbox has written it. So it is opened in memory, where it can name no file, and its own code never runs.
fn keep_only(content: &[u8], tables: &[String]) -> rusqlite::Result<Vec<u8>> {
    let (mut database, start) = (Connection::open_in_memory()?, Instant::now());
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
    for feature in [
        DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA,
        DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER,
        DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW,
        DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY,
    ] {
        database.set_db_config(feature, false)?;
    }
    database.progress_handler(1000, Some(move || start.elapsed() > PATIENCE))?;
    database.execute_batch("PRAGMA cell_size_check = ON; PRAGMA temp_store = MEMORY")?;
    database.deserialize_read_exact(MAIN_DB, content, content.len(), false)?;
    // A virtual table has no page of its own. What it stores is in plain ones.
    let listing = "SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage > 0";
    let names: Vec<String> =
        database.prepare(listing)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
    for name in names.iter().filter(|name| !tables.contains(name)) {
        database.execute(&format!("DELETE FROM \"{}\"", name.replace('"', "\"\"")), [])?;
    }
    // Deleted rows stay in the file until this.
    database.execute_batch("VACUUM")?;
    Ok(database.serialize(MAIN_DB)?.to_vec())
}
